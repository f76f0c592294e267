"""Horovod's Spark interface, without its estimators: `engine.spark.run`."""

from engine.spark._run import run as run
