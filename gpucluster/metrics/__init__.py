"""Pairwise distances and clustering scores."""

from gpucluster._distance.registry import METRIC_NAMES as METRIC_NAMES
