"""Clustering methods, one a file, written once against the Array API."""
