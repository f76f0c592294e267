"""Importing this registers the torch.distributed back end "engine". PyTorch 2.5 and later do so alone."""

import importlib as _importlib

_importlib.import_module("_collective_engine_torch").register()
