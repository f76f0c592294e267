"""Loading a model so that it goes on training on all ranks."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

from engine.keras._library import IS_KERAS_3, keras
from engine.keras._normalization import NAME, SyncBatchNormalization
from engine.keras._optimizer import Distribution, distribute, is_distributed, optimizers_of
from engine.keras._private import must_keep_xla_off
from engine.training.adapter import Compressor, NoneCompressor, Options


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: type[Compressor] = NoneCompressor,
    legacy_opts: bool = False,
    **options: Any,
) -> Any:
    """Keras's `load_model`, with the optimizer made distributed and its state kept.

    `options` are further arguments of `DistributedOptimizer`, since a saved model does not hold them.
    """
    chosen = Options.from_arguments(compression=compression, **options)
    custom = {each.__name__: each for each in custom_optimizers or ()} | dict(custom_objects or {})
    if zipfile.is_zipfile(filepath):  # only the zip format distinguishes our layer from Keras's own
        custom.setdefault("BatchNormalization", SyncBatchNormalization)
    model = keras.models.load_model(filepath, custom_objects=custom)
    _synchronize(model)
    for optimizer in optimizers_of(model):
        if not is_distributed(optimizer):
            distribute(optimizer, Distribution(chosen))
    if must_keep_xla_off():  # the model may have been saved with XLA on
        model.jit_compile = False
    return model


def _synchronize(layer: Any) -> None:
    if type(layer) is keras.layers.BatchNormalization and layer.name.startswith(NAME):
        object.__setattr__(layer, "__class__", SyncBatchNormalization)
        if not IS_KERAS_3:
            layer.fused = False
    for each in getattr(layer, "layers", ()):
        _synchronize(each)
