"""Hierarchical methods."""
