"""Tests that need TensorFlow or Keras, which have environments of their own."""
