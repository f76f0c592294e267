"""Horovod's elastic training for tf.keras: `hvd.elastic`."""

from engine.keras.elastic import *  # noqa: F403
