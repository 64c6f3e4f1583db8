"""End-to-end fits of every method, and basic array operations, for comparing two devices."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gpucluster import (
    DBSCAN,
    HDBSCAN,
    ISODATA,
    OPTICS,
    AgglomerativeClustering,
    DivisiveClustering,
    GaussianMixture,
    KMeans,
    KNeighborsClassifier,
    LeaderClustering,
    MaxMinClustering,
    MeanDistanceClassifier,
    MiniBatchKMeans,
    NearestCentroid,
    NearestNeighbors,
    PrototypeClassifier,
    calinski_harabasz_score,
    config,
    davies_bouldin_score,
    pairwise_distances,
    silhouette_score,
    slic,
)
from gpucluster._arrays import Array, ops, sorting, sums
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.sparse import as_dense, as_sparse
from gpucluster._kernels.selection import Cost, select_device

# Enough samples that k-means prunes with bounds. Quadratic methods use a prefix.
_N_SAMPLES = 24_000
_N_PREFIX = 600
_N_QUERIES = 100
# Relative to an output's maximum absolute value. Integer outputs must be equal.
_TOLERANCES = {"float32": 2e-4, "float64": 1e-9}


class CheckData(NamedTuple):
    X: Array
    y: Array
    eps: float  # A radius at which there are core, border and noise samples.

    def get_prefix(self) -> tuple[Array, Array]:
        return self.X[:_N_PREFIX, :], self.y[:_N_PREFIX]

    def get_queries(self) -> Array:
        return self.X[-_N_QUERIES:, :]


type Job = Callable[[CheckData, str], list[Any]]


def make_check_data(n_features: int, dtype: str) -> CheckData:
    """Make six blobs. Every fifth sample is rounded to integers, which gives exact ties."""
    generator = np.random.default_rng(n_features)
    y = generator.integers(6, size=_N_SAMPLES)
    X = generator.normal(0, 4, (6, n_features))[y] + generator.normal(size=(len(y), n_features))
    X[::5] = np.round(X[::5])
    distances = np.linalg.norm(X[:100, None] - X[:_N_PREFIX], axis=2)
    return CheckData(X.astype(dtype), y, float(np.median(np.sort(distances)[:, 4])))


def _make_cluster_job(model: Any, *attributes: str, is_sparse: bool = False) -> Job:
    def run_job(data: CheckData, device: str) -> list[Any]:
        estimator = clone(model).set_params(device=device)
        if isinstance(estimator, DBSCAN):
            estimator.set_params(eps=data.eps)
        if isinstance(estimator, LeaderClustering):
            estimator.set_params(threshold=2 * data.eps)
        convert = as_sparse if is_sparse else as_dense
        X = convert(data.get_prefix()[0])
        queries = convert(data.get_queries())
        outputs = [estimator.fit_predict(X), *(getattr(estimator, name) for name in attributes)]
        return [*outputs, estimator.predict(queries)] if hasattr(estimator, "predict") else outputs

    return run_job


def _make_classifier_job(model: Any) -> Job:
    def run_job(data: CheckData, device: str) -> list[Any]:
        fitted = clone(model).set_params(device=device).fit(*data.get_prefix())
        return [fitted.predict(data.get_queries()), fitted.score(*data.get_prefix())]

    return run_job


def _run_lloyd(data: CheckData, device: str) -> list[Any]:
    model = KMeans(64, init=data.X[:64, :], max_iter=4, tol=0, device=device).fit(data.X)
    queries = data.get_queries()
    return [model.labels_, model.cluster_centers_, model.transform(queries), model.score(queries)]


def _run_partial_fit(data: CheckData, device: str) -> list[Any]:
    model = MiniBatchKMeans(6, random_state=0, device=device)
    model.partial_fit(data.get_prefix()[0]).partial_fit(data.get_queries())
    return [model.labels_, model.cluster_centers_]


def _run_neighbors(data: CheckData, device: str) -> list[Any]:
    X = data.get_prefix()[0]
    queries = data.get_queries()
    model = NearestNeighbors(7, radius=data.eps, device=device).fit(X)
    graph = model.radius_neighbors_graph(queries, mode="distance", sort_results=True)
    manhattan = NearestNeighbors(3, metric="manhattan", device=device).fit(X)
    outputs = [*model.kneighbors(queries), *model.kneighbors(), *manhattan.kneighbors(queries)]
    return [*outputs, graph.indices, graph.data]


def _run_distances(data: CheckData, device: str) -> list[Any]:
    return [
        pairwise_distances(data.get_prefix()[0], data.get_queries(), metric, device=device)
        for metric in ("euclidean", "manhattan", "cosine")
    ]


def _run_precomputed(data: CheckData, device: str) -> list[Any]:
    # Chebyshev distances involve no summation, so every device gets the same matrix.
    matrix = pairwise_distances(data.get_queries(), metric="chebyshev", device=device)
    models = [DBSCAN(2.0), HDBSCAN(), AgglomerativeClustering(6, linkage="average")]
    return [
        model.set_params(metric="precomputed", device=device).fit_predict(matrix)
        for model in models
    ]


def _run_scores(data: CheckData, device: str) -> list[Any]:
    X, y = data.get_prefix()
    silhouette = silhouette_score(X, y, sample_size=300, random_state=0, device=device)
    scores = (calinski_harabasz_score, davies_bouldin_score)
    # The silhouette of float32 samples is summed from float32 distances.
    return [np.float32(silhouette), *(score(X, y, device=device) for score in scores)]


def _run_slic(data: CheckData, device: str) -> list[Any]:
    return [slic(data.X[:1200, :3].reshape(30, 40, 3), 12, 1.0, sigma=1, device=device)]


def _run_array_operations(data: CheckData, request: str) -> list[Any]:
    device = select_device(request, data.X, Cost())
    with device.activate():
        xp = device.xp
        labels = device.put(data.y)
        values = device.put(data.X, xp.float64)[:, 0] / 3
        outputs = [ops.count_labels(labels, 6), ops.compute_prefix_sum(labels)]
        outputs += [sorting.argsort_labels(labels, 6), sorting.find_largest(values, 50)]
        for reduction in ("minimum", "maximum"):
            extremes = device.zeros(6, xp.float64)
            ops.scatter(reduction, extremes, labels, values)
            outputs.append(extremes.view(xp.int64))
        return [*outputs, np.float64(sums.compute_repeatable_sum(values * values)).view(np.int64)]


JOBS: dict[str, Job] = {
    "array operations": _run_array_operations,
    "distance matrix": _run_distances,
    "nearest neighbors": _run_neighbors,
    "k-means": _make_cluster_job(KMeans(8, random_state=0), "cluster_centers_", "inertia_"),
    "k-means, Lloyd": _run_lloyd,
    "k-means, sparse": _make_cluster_job(KMeans(6, random_state=0), is_sparse=True),
    "mini-batch k-means": _make_cluster_job(MiniBatchKMeans(6, max_iter=3, random_state=0)),
    "partial_fit": _run_partial_fit,
    "ISODATA": _make_cluster_job(ISODATA(6, random_state=0), "cluster_centers_"),
    "leader": _make_cluster_job(LeaderClustering(), "cluster_centers_"),
    "max-min": _make_cluster_job(MaxMinClustering(0.3), "center_indices_"),
    "Gaussian mixture": _make_cluster_job(GaussianMixture(6, random_state=0), "means_"),
    "DBSCAN": _make_cluster_job(DBSCAN(), "core_sample_indices_"),
    "HDBSCAN": _make_cluster_job(HDBSCAN(10), "probabilities_"),
    "OPTICS": _make_cluster_job(OPTICS(min_samples=10), "ordering_", "core_distances_"),
    **{
        f"{method} linkage": _make_cluster_job(
            AgglomerativeClustering(40, linkage=method), "children_", "distances_"
        )
        for method in ("single", "ward", "average", "centroid")
    },
    "DIANA": _make_cluster_job(DivisiveClustering(6), "distances_"),
    "bisecting": _make_cluster_job(DivisiveClustering(6, method="bisecting", random_state=0)),
    "precomputed": _run_precomputed,
    "SLIC": _run_slic,
    "k-NN classifier": _make_classifier_job(KNeighborsClassifier(weights="distance")),
    "nearest centroid": _make_classifier_job(NearestCentroid()),
    "mean distance": _make_classifier_job(MeanDistanceClassifier()),
    "prototypes": _make_classifier_job(PrototypeClassifier(2, random_state=0)),
    "scores": _run_scores,
}


def compute_outputs(job_name: str, data: CheckData, device: str, kernels: str) -> list[Array]:
    """Return the job's outputs on the host. A fallback to a portable kernel is an error."""
    with config(kernels=kernels), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("error", "The CUDA kernel")
        outputs = JOBS[job_name](data, device)
    return [
        np.asarray(value) if np.isscalar(value) else to_host(as_dense(value)) for value in outputs
    ]


def find_mismatch(actual: list[Array], expected: list[Array]) -> str | None:
    """Describe the first output that differs, or return None."""
    for index, (left, right) in enumerate(zip(actual, expected, strict=True)):
        if left.shape != right.shape:
            return f"output {index} has shape {left.shape}; expected {right.shape}"
        is_equal = left == right
        if tolerance := _TOLERANCES.get(right.dtype.name):
            max_abs = np.abs(right).max(initial=0, where=np.isfinite(right))
            is_equal = np.isclose(left, right, 0, tolerance * max_abs)
        if not is_equal.all():
            return f"output {index} differs in {np.sum(~is_equal)} of {right.size} values"
    return None
