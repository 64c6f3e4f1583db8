"""Distance matrices."""

from functools import partial

import numpy as np

from bench.benchmark import (
    Benchmark,
    bind_setup,
    compare_values,
    format_count,
    format_shape,
    to_numpy,
    to_torch,
)
from bench.datasets import make_samples

_FAISS_METRICS = {"euclidean": "METRIC_L2", "manhattan": "METRIC_L1", "chebyshev": "METRIC_Linf"}


def _setup_numpy_cosine(data):
    def compute_distances():
        X, Y = (array / np.linalg.norm(array, axis=1, keepdims=True) for array in data.values())
        products = X @ Y.T
        return np.subtract(1, products, out=products)

    return compute_distances


def _take_last_block(result, data):
    matrix, exponent = result if isinstance(result, tuple) else (result, 1)
    return to_numpy(matrix[-300:, -300:]) ** exponent


def make_pairwise(
    n_samples_X, n_samples_Y, n_features, metric, target=1, kind="blobs", dtype="float32"
):
    def setup_function(pairwise_distances, data, **options):
        return partial(pairwise_distances, data["X"], data["Y"], metric, **options)

    def setup_faiss(data):
        import faiss

        faiss_metric = getattr(faiss, _FAISS_METRICS[metric])
        # faiss returns squared distances. Their square roots are taken outside the timing.
        exponent = 0.5 if metric == "euclidean" else 1
        return lambda: (faiss.pairwise_distances(data["X"], data["Y"], faiss_metric), exponent)

    def setup_torch(data):
        import torch

        p = 2 if metric == "euclidean" else 1
        return partial(torch.cdist, to_torch(data["X"]), to_torch(data["Y"]), p=p)

    baselines = {"scikit-learn": bind_setup("sklearn.metrics:pairwise_distances", setup_function)}
    if metric == "cosine":
        baselines["NumPy"] = _setup_numpy_cosine
    elif dtype == "float32" and metric in _FAISS_METRICS:
        baselines["faiss-cpu"] = setup_faiss
    shape = f"{format_count(n_samples_X)}×{format_shape(n_samples_Y, n_features, kind, dtype)}"
    return Benchmark(
        name=f"distance matrix, {metric}, {shape}",
        make_data=lambda: {
            "X": make_samples(n_samples_X, n_features, kind, dtype),
            "Y": make_samples(n_samples_Y, n_features, kind, dtype, seed=3),
        },
        setup=bind_setup("gpucluster:pairwise_distances", setup_function),
        baselines=baselines,
        compare=partial(compare_values, rtol=1e-3),
        target=target,
        summarize=_take_last_block,
        gpu_baselines={"PyTorch": setup_torch} if metric in ("euclidean", "manhattan") else {},
        work=(n_samples_X * n_samples_Y * 4, n_samples_X * n_samples_Y * n_features * 2),
    )


BENCHMARKS = [
    make_pairwise(10_000, 10_000, 64, "euclidean"),
    make_pairwise(10_000, 10_000, 64, "cosine"),
    make_pairwise(10_000, 10_000, 64, "manhattan", target=2),
    make_pairwise(5000, 5000, 768, "euclidean", dtype="float64"),
]
