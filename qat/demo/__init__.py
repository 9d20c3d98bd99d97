"""The small, real training run behind `qat demo`."""
