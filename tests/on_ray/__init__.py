"""Tests that need Ray. `make suite-ray` runs them where there is only loopback."""
