"""Looks at a model: its plan, its costs, and what quantizing does to it."""
