"""DBSCAN, HDBSCAN and OPTICS."""

from functools import partial

import numpy as np

from bench.benchmark import (
    Benchmark,
    bind_setup,
    compare_partitions,
    format_shape,
    make_sklearn_benchmark,
    subsample_evenly,
    to_cupy,
    to_numpy,
    to_torch,
)
from bench.datasets import make_samples


def _summarize_dbscan(result, data):
    labels, core_indices = map(to_numpy, result)
    is_core = np.zeros(len(labels), bool)
    is_core[core_indices.astype(int, copy=False)] = True
    return subsample_evenly(labels), subsample_evenly(is_core)


def _compare_dbscan(actual, expected):
    """Compare noise and core samples only: a border sample may join either of two clusters."""
    from sklearn.metrics import adjusted_rand_score

    labels, is_core = actual
    expected_labels, _ = expected
    n_mismatches = np.count_nonzero((labels < 0) != (expected_labels < 0))
    pairs = np.unique(np.column_stack([labels, expected_labels])[is_core], axis=0)
    if n_mismatches == 0 and len(pairs) == len(set(pairs[:, 0])) == len(set(pairs[:, 1])):
        return True, "same noise and clusters"
    ari = adjusted_rand_score(labels[is_core], expected_labels[is_core])
    return False, f"noise differs in {n_mismatches} samples, ARI {ari:.4f}"


def make_dbscan(n_samples, n_features, eps, kind="blobs", dtype="float32", baseline_names=None):
    def setup_estimator(estimator_class, data, **options):
        model = estimator_class(eps=eps, min_samples=10, **options)
        return lambda: (model.fit(data["X"]).labels_, model.core_sample_indices_)

    def setup_wang_gu_shun(data):
        from dbscan import DBSCAN

        return partial(DBSCAN, data["X"].astype(float), eps=eps, min_samples=10)

    def setup_flashlib(data):
        from flashlib.primitives.dbscan import flash_dbscan

        X = to_torch(data["X"])
        return lambda: (flash_dbscan(X, eps, 10), [])

    def setup_cuml(data):
        from cuml.cluster import DBSCAN

        return setup_estimator(DBSCAN, {"X": to_cupy(data["X"])})

    baselines = {
        "dbscan": setup_wang_gu_shun,
        "scikit-learn": bind_setup("sklearn.cluster:DBSCAN", setup_estimator, n_jobs=-1),
        "scikit-learn-intelex": bind_setup("sklearnex.cluster:DBSCAN", setup_estimator),
    }
    baseline_names = baseline_names or ["dbscan" if n_features <= 3 else "scikit-learn-intelex"]
    return Benchmark(
        name=f"DBSCAN, {format_shape(n_samples, n_features, kind, dtype)}, eps {eps:g}",
        make_data=lambda: {"X": make_samples(n_samples, n_features, kind, dtype, n_centers=20)},
        setup=bind_setup("gpucluster:DBSCAN", setup_estimator),
        baselines={name: baselines[name] for name in baseline_names},
        compare=_compare_dbscan,
        summarize=_summarize_dbscan,
        gpu_baselines={"flashlib": setup_flashlib, "cuML": setup_cuml},
        work=(n_samples * (4 * n_features + 8), 0),
    )


def make_hdbscan(n_samples, n_features, kind="blobs", dtype="float32"):
    def setup_gpucluster(data, device):
        from gpucluster import HDBSCAN

        return lambda: HDBSCAN(50, 10, device=device).fit_predict(data["X"])

    def setup_fast_hdbscan(data):
        from fast_hdbscan import HDBSCAN

        # Its min_samples excludes the sample itself.
        return lambda: HDBSCAN(min_cluster_size=50, min_samples=9).fit_predict(data["X"])

    def setup_flashlib(data):
        from flashlib.primitives.hdbscan import flash_hdbscan

        return partial(flash_hdbscan, to_torch(data["X"]), min_cluster_size=50, min_samples=10)

    def setup_cuml(data):
        from cuml.cluster import HDBSCAN

        X = to_cupy(data["X"])
        return lambda: HDBSCAN(min_cluster_size=50, min_samples=9).fit_predict(X)

    return Benchmark(
        name=f"HDBSCAN, {format_shape(n_samples, n_features, kind, dtype)}",
        make_data=lambda: {"X": make_samples(n_samples, n_features, kind, dtype, n_centers=20)},
        setup=setup_gpucluster,
        baselines={"fast_hdbscan": setup_fast_hdbscan},
        compare=partial(compare_partitions, min_ari=0.98),
        gpu_baselines={"flashlib": setup_flashlib, "cuML": setup_cuml},
    )


def make_optics(n_samples, n_features):
    def setup_estimator(estimator_class, data, **options):
        return lambda: estimator_class(min_samples=10, **options).fit_predict(data["X"])

    return make_sklearn_benchmark(
        name=f"OPTICS, {format_shape(n_samples, n_features)}",
        make_data=lambda: {"X": make_samples(n_samples, n_features, n_centers=20)},
        setup=setup_estimator,
        sklearn_path="cluster:OPTICS",
        compare=partial(compare_partitions, min_ari=0.98),
        target=20,
    )


BENCHMARKS = [
    make_dbscan(1_000_000, 2, 0.026),
    make_dbscan(1_000_000, 3, 0.17),
    make_dbscan(200_000, 8, 1.65),
    make_dbscan(50_000, 64, 9.1),
    make_dbscan(230_000, 2, 0.1001, kind="places", dtype="float64"),
    make_hdbscan(200_000, 3),
    make_optics(20_000, 3),
]
