"""Thin adapters from what users have to the graph that the rewriter works on."""
