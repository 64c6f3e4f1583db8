"""Exact clustering and distance classifiers for NVIDIA GPUs and CPUs."""

import lazy_loader

__version__ = "0.1.0"

# The names are in __init__.pyi. Each is imported when first used, as scikit-learn takes a second.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# A star import must not shadow scikit-learn's packages of the same names.
__all__ = sorted(set(_names) - {"cluster", "metrics", "mixture", "neighbors", "segmentation"})
