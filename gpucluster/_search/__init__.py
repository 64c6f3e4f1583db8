"""Exact queries built on the primitives: indexes, pruning, and filter and refine."""
