"""Horovod's Keras callbacks."""

from engine.keras.callbacks import *  # noqa: F403
