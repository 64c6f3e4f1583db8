"""`demo`: k-means on the patches of two photographs."""

import argparse
import gc
import math
import sys
import timeit
from typing import Any

import numpy as np

from gpucluster import KMeans
from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer
from gpucluster._arrays.cuda_runtime import get_cuda_error

_PATCH_SHAPE = (4, 4)


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("demo", help="Cluster the patches of two photographs.")
    parser.add_argument(
        "-k", "--n-clusters", type=int, default=64, help="number of clusters (default: 64)"
    )
    parser.add_argument("--samples", type=int, help="maximum number of evenly spaced patches")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if available)")
    parser.set_defaults(run=_run_demo)


def load_image_patches() -> Array:
    """Return every 4 × 4 patch of scikit-learn's two sample images, as a row of RGB values."""
    from sklearn.datasets import load_sample_images

    images = np.stack(load_sample_images().images)
    patches = np.lib.stride_tricks.sliding_window_view(images, _PATCH_SHAPE, axis=(1, 2))
    return patches.reshape(-1, 3 * math.prod(_PATCH_SHAPE)).astype(np.float32)


def _run_demo(options: argparse.Namespace) -> None:
    X = load_image_patches()
    if options.samples is not None:
        X = X[:: math.ceil(len(X) / Integer(1).check("--samples", options.samples))]
    device = options.device or ("cpu" if get_cuda_error() else "cuda")
    model = KMeans(options.n_clusters, random_state=0, device=device, verbose=sys.stderr.isatty())
    print(f"data     {len(X):,} patches of {X.shape[1]} values, from two photographs")
    seconds = timeit.repeat(lambda: model.fit(X), setup=gc.enable, repeat=2, number=1)
    cluster_sizes = np.bincount(model.labels_)
    explained_variance = 1 - model.inertia_ / (X.var(axis=0, dtype=np.float64).sum() * len(X))
    note = f" (no GPU: {get_cuda_error()})" if not options.device and get_cuda_error() else ""
    print(f"device   {model.device_}{note}")
    print(f"kernels  {model.kernels_}")
    print(f"time     {seconds[1]:.2f} s ({seconds[0]:.2f} s for the first fit, with kernel setup)")
    print(
        f"result   {len(cluster_sizes)} clusters of {cluster_sizes.min():,} to "
        f"{cluster_sizes.max():,} patches after {model.n_iter_} iterations, "
        f"explaining {explained_variance:.1%} of the variance"
    )
