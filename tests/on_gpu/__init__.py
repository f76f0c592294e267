"""Tests that only a real GPU can run. ci/gpu-check runs them."""
