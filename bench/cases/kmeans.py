"""K-means from fixed initial centers, and with each library's defaults."""

from typing import Any, NamedTuple

import numpy as np

from bench.benchmark import (
    Benchmark,
    bind_setup,
    format_shape,
    make_sklearn_benchmark,
    subsample_evenly,
    to_cupy,
    to_numpy,
    to_torch,
)
from bench.datasets import make_samples

MAX_ITER = 20


class KMeansSummary(NamedTuple):
    inertia: float
    labels: Any
    n_iter: int
    ignores_init: bool


def summarize_centers(result, data):
    """Evaluate the centers on a subsample in float64, independently of the implementation.

    `result` is `(centers, n_iter)`, with a third item if the implementation ignores `data["init"]`.
    """
    from sklearn.metrics import pairwise_distances_argmin_min

    X = subsample_evenly(data["X"], data.get("n_evaluated", 20_000)).astype(float)
    labels, distances = pairwise_distances_argmin_min(X, to_numpy(result[0]).astype(float))
    return KMeansSummary(np.sum(distances**2), labels, int(result[1]), len(result) > 2)


def compare_solutions(actual, expected):
    inertia_change = expected.inertia / max(actual.inertia, 1e-300) - 1
    mismatch_rate = np.mean(actual.labels != expected.labels)
    note = "different init" if expected.ignores_init else f"{mismatch_rate:.2%} of labels differ"
    if actual.n_iter != expected.n_iter:
        note += f", {expected.n_iter} iterations vs. {actual.n_iter}"
    agrees = bool(inertia_change > -0.01 or expected.ignores_init)
    return agrees, f"inertia {inertia_change:+.2%}, {note}"


def _compare_inertia(actual, expected):
    agrees = bool(actual.inertia <= expected.inertia * (1 + 1e-9))
    return agrees, f"inertia {expected.inertia / actual.inertia - 1:+.2%}"


def _setup_estimator(estimator_class, data, **options):
    init = data["init"]
    model = estimator_class(
        n_clusters=len(init), init=init, n_init=1, max_iter=MAX_ITER, tol=0, **options
    )
    return lambda: (model.fit(data["X"]).cluster_centers_, model.n_iter_)


def _setup_faiss(data):
    import faiss

    X = data["X"]
    model = faiss.Kmeans(
        X.shape[1], len(data["init"]), niter=MAX_ITER, max_points_per_centroid=len(X)
    )

    def fit_centers():
        model.train(X, init_centroids=data["init"])
        return model.centroids, len(model.obj)

    return fit_centers


def _setup_superkmeans(data):
    from superkmeans import SuperKMeans

    X = data["X"]
    k = len(data["init"])
    options = {
        "hierarchical": False,
        "use_blas_only": True,
        "early_termination": False,
        "iters": MAX_ITER,
        "sampling_fraction": 1.0,
        "max_points_per_cluster": len(X),
    }
    # It accepts no initial centers, so its inertia is that of another local minimum.
    return lambda: (SuperKMeans(k, X.shape[1], **options).train(X), MAX_ITER, "ignores init")


def _setup_batched(fit_batched, data):
    X = to_torch(data["X"])[None]
    init = to_torch(data["init"])[None]

    def fit_centers():
        # flashlib overwrites init_centroids.
        _, centers, n_iter = fit_batched(
            X, init.shape[1], max_iters=MAX_ITER, init_centroids=init.clone()
        )
        return centers[0], n_iter

    return fit_centers


def _setup_cuml(data):
    from cuml.cluster import KMeans

    return _setup_estimator(KMeans, {name: to_cupy(array) for name, array in data.items()})


def make_lloyd(n_samples, n_features, k, target=2, kind="blobs", dtype="float32"):
    def make_data():
        X = make_samples(n_samples, n_features, kind, np.promote_types(dtype, "float32"))
        X = X.astype(dtype, copy=False)
        return {"X": X, "init": X[np.random.default_rng(2).choice(n_samples, k, replace=False)]}

    n_values = MAX_ITER * n_samples * n_features
    benchmark = make_sklearn_benchmark(
        name=f"k-means, 20 iterations, {format_shape(n_samples, n_features, kind, dtype)}, k = {k}",
        make_data=make_data,
        setup=_setup_estimator,
        sklearn_path="cluster:KMeans",
        compare=compare_solutions,
        target=target,
        summarize=summarize_centers,
        gpu_baselines={
            "flashlib": bind_setup("flashlib.primitives.kmeans:flash_kmeans", _setup_batched),
            "flash-kmeans": bind_setup("flash_kmeans:batch_kmeans_Euclid", _setup_batched),
            "cuML": _setup_cuml,
        },
        work=(n_values * np.dtype(dtype).itemsize, n_values * k * 2),
    )
    if dtype == "float32":
        benchmark.baselines["faiss-cpu"] = _setup_faiss
        if n_features >= 128:
            benchmark.baselines["superkmeans"] = _setup_superkmeans
    return benchmark


def make_default_kmeans(n_samples, n_features, k, kind="blobs", breathing=True):
    def setup_estimator(estimator_class, data, **options):
        model = estimator_class(k, random_state=0, **options)
        return lambda: (model.fit(data["X"]).cluster_centers_, model.n_iter_)

    variant = "defaults" if breathing else "no breathing"
    return Benchmark(
        name=f"k-means, {variant}, {format_shape(n_samples, n_features, kind)}, k = {k}",
        make_data=lambda: {
            "X": make_samples(n_samples, n_features, kind),
            "n_evaluated": n_samples,
        },
        setup=bind_setup("gpucluster:KMeans", setup_estimator, breathing=breathing),
        baselines={"scikit-learn": bind_setup("sklearn.cluster:KMeans", setup_estimator)},
        compare=_compare_inertia,
        target=5,
        summarize=summarize_centers,
    )


BENCHMARKS = [
    make_lloyd(1_000_000, 3, 64, target=5),
    make_lloyd(1_000_000, 32, 256),
    make_lloyd(200_000, 128, 1024),
    make_lloyd(100_000, 768, 256),
    make_lloyd(1000, 8, 8, target=None),
    make_lloyd(200_000, 128, 1024, target=1, kind="uniform"),
    make_lloyd(500_000, 48, 256, kind="photographs"),
    make_lloyd(500_000, 16, 100, dtype="float64"),
    make_default_kmeans(1_000_000, 32, 256),
]
