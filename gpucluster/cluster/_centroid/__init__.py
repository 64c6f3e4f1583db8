"""Centroid methods."""
