"""Writes a Plan as a .tflite file."""
