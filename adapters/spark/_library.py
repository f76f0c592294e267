"""Importing PySpark."""

try:
    import pyspark
except ModuleNotFoundError as error:
    if error.name != "pyspark":
        raise
    raise ModuleNotFoundError("engine.spark needs PySpark: pip install pyspark", name="pyspark") from None

__all__ = ["pyspark"]
