"""TF1 graphs: rewriting them in place, their checkpoints, and frozen copies."""
