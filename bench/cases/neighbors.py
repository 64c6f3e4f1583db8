"""Nearest neighbors: building and querying an index, and the latency of a single prediction."""

import numpy as np

from bench.benchmark import (
    Benchmark,
    bind_setup,
    format_count,
    format_shape,
    make_sklearn_benchmark,
    to_cupy,
    to_numpy,
    to_torch,
)
from bench.datasets import make_samples


def _compare_neighbor_distances(actual, expected):
    """Compare distances, not indices: tied neighbors are equally correct."""
    agrees = bool((actual <= expected * (1 + 1e-9)).all())
    return agrees, f"{np.mean(expected > actual * (1 + 1e-9)):.2%} of neighbors are farther"


def _compare_classes(actual, expected):
    return (True, "same class") if actual == expected else (False, "different class")


def make_knn(
    n_samples,
    n_features,
    n_queries,
    k=10,
    metric="euclidean",
    target=2,
    kind="blobs",
    dtype="float32",
):
    def make_data():
        samples = make_samples(n_samples + n_queries, n_features, kind, dtype)
        is_query = np.random.default_rng(4).permutation(len(samples)) < n_queries
        return {"X": samples[~is_query], "Y": samples[is_query]}

    def setup_estimator(estimator_class, data, **options):
        model = estimator_class(n_neighbors=k, metric=metric, **options)
        return lambda: model.fit(data["X"]).kneighbors(data["Y"])[1]

    def setup_scipy(data):
        from scipy.spatial import KDTree

        return lambda: KDTree(data["X"], balanced_tree=False).query(data["Y"], k, workers=-1)[1]

    def setup_quitefastmst(data):
        from quitefastmst import knn_euclid

        return lambda: knn_euclid(data["X"], k, data["Y"])[1]

    def setup_faiss(data):
        import faiss

        faiss_metric = faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_L1
        return lambda: faiss.knn(data["Y"], data["X"], k, faiss_metric)[1]

    def setup_flashlib(data):
        from flashlib.primitives.knn import flash_knn

        X, Y = map(to_torch, data.values())
        return lambda: flash_knn(Y, X, k)[1]

    def setup_cuml(data):
        from cuml.neighbors import NearestNeighbors

        return setup_estimator(NearestNeighbors, {key: to_cupy(data[key]) for key in data})

    def setup_jztree(data):
        import jax
        from jztree.knn import knn

        X, Y = map(jax.device_put, data.values())
        return lambda: knn.jit(X, k, part_query=Y)[1].block_until_ready()

    def setup_cupy_knn(data):
        from cupy_knn import LBVHIndex

        X, Y = map(to_cupy, data.values())
        index = LBVHIndex()
        index.prepare_knn_default(k)

        def find_neighbors():
            index.build(X)
            return index.query_knn(Y)[0]

        return find_neighbors

    def compute_exact_distances(result, data):
        indices = to_numpy(result[:500])
        differences = data["X"][indices].astype(float) - data["Y"][: len(indices), None]
        distances = np.linalg.norm(differences, 2 if metric == "euclidean" else 1, axis=2)
        return np.sort(distances, axis=1)

    if n_features <= 8:
        baselines = {"SciPy": setup_scipy}
        baselines |= {"quitefastmst": setup_quitefastmst} if n_features > 1 else {}
        gpu_baselines = (
            {"jztree": setup_jztree, "cupy-knn": setup_cupy_knn} if n_features == 3 else {}
        )
    else:
        baselines = {
            "scikit-learn": bind_setup(
                "sklearn.neighbors:NearestNeighbors", setup_estimator, n_jobs=-1
            ),
            "scikit-learn-intelex": bind_setup(
                "sklearnex.neighbors:NearestNeighbors", setup_estimator, algorithm="brute"
            ),
        }
        baselines |= {"faiss-cpu": setup_faiss} if dtype == "float32" else {}
        gpu_baselines = {"flashlib": setup_flashlib}
    job_name = f"{k} nearest" if metric == "euclidean" else f"{k} nearest, {metric}"
    shape = format_shape(n_samples, n_features, kind, dtype)
    return Benchmark(
        name=f"{job_name}, {shape}, {format_count(n_queries)} queries",
        make_data=make_data,
        setup=bind_setup("gpucluster:NearestNeighbors", setup_estimator),
        baselines=baselines,
        compare=_compare_neighbor_distances,
        target=target,
        summarize=compute_exact_distances,
        gpu_baselines=gpu_baselines | {"cuML": setup_cuml},
        work=(
            (n_samples + n_queries) * n_features * 4 + n_queries * k * 16,
            2 * n_samples * n_queries * n_features * (n_features > 8),
        ),
    )


def make_single_prediction(n_samples, n_features):
    def make_data():
        X = make_samples(n_samples + 1, n_features)
        return {"X": X[1:], "y": (X[1:, 0] > 0).astype(int), "query": X[:1]}

    def setup_estimator(estimator_class, data, **options):
        model = estimator_class(**options).fit(data["X"], data["y"])
        return lambda: model.predict(data["query"])

    return make_sklearn_benchmark(
        name=f"predict one row, 5 neighbours, {format_shape(n_samples, n_features)}",
        make_data=make_data,
        setup=setup_estimator,
        sklearn_path="neighbors:KNeighborsClassifier",
        compare=_compare_classes,
        target=1,
        summarize=lambda labels, data: to_numpy(labels)[0],
    )


BENCHMARKS = [
    make_knn(1_000_000, 3, 1_000_000),
    make_knn(200_000, 128, 10_000),
    make_knn(50_000, 32, 5000, metric="manhattan"),
    make_knn(200_000, 128, 10_000, target=1, kind="uniform"),
    make_knn(200_000, 48, 10_000, kind="photographs"),
    make_knn(200_000, 8, 50_000, dtype="float64"),
    make_single_prediction(1_000_000, 3),
    make_single_prediction(5000, 3),
    make_single_prediction(2000, 64),
    make_single_prediction(200_000, 128),
]
