"""The tests that need PySpark and Java. `make suite-spark` runs them."""
