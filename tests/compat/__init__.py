"""The same programs under Horovod and under the engine. `make compat` runs them."""
