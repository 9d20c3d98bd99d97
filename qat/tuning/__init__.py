"""Ways to find good ranges and weights."""
