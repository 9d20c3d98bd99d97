"""Recognises layers among TensorFlow ops, a file per family. Nothing here changes the graph."""
