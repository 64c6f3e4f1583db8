"""Neighbor search and the distance classifiers, written once against the Array API."""
