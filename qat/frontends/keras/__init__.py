"""Keras 3 and tf-keras models."""
