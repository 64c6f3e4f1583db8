"""Seeded, mostly ill-conditioned datasets, and float64 reference distances."""

import numpy as np
from scipy.spatial.distance import cdist

DATASET_KINDS = (
    "blobs",
    "uniform",
    "lattice",
    "duplicates",
    "offset",
    "outlier",
    "scales",
    "separated",
)
METRICS = {
    "euclidean": {},
    "sqeuclidean": {},
    "manhattan": {},
    "chebyshev": {},
    "minkowski": {"p": 3},
    "cosine": {},
    "correlation": {},
    "angular": {},
    "mahalanobis": {},
    "seuclidean": {},
    "hamming": {},
    "hamming_count": {},
    "haversine": {},
    "geo": {},
}


def make_samples(kind, n_samples, n_features, dtype="float64", seed=0, n_centers=6):
    """Return a dataset of one of DATASET_KINDS. The blob means do not depend on `seed`."""
    generator = np.random.default_rng(seed)
    means = np.random.default_rng(99).normal(size=(n_centers, n_features))
    noise = generator.normal(size=(n_samples, n_features))
    labels = generator.integers(n_centers, size=n_samples)
    rows = 4 * means[labels] + noise
    if kind == "uniform":
        rows = generator.random((n_samples, n_features))
    elif kind == "lattice":
        side_length = max(round(n_samples ** (1 / n_features)), 2)
        rows = generator.integers(side_length, size=(n_samples, n_features))
    elif kind == "duplicates":
        rows = rows[generator.integers(max(n_samples // 8, 2), size=n_samples)]
    elif kind == "offset":
        rows += 4_189_098 if dtype == "float64" else 10_000
    elif kind == "outlier":
        rows[n_samples // 2] = 1e15
    elif kind == "scales":
        rows *= np.logspace(-6, 6, n_features)
    elif kind == "separated":
        rows = 1e4 * means[labels] + noise
    return rows.astype(dtype)


def make_metric_samples(metric, n_samples, n_features=5, dtype="float64", seed=0, kind="blobs"):
    """Return samples in the domain of `metric`."""
    if metric in ("geo", "haversine"):
        generator = np.random.default_rng(seed)
        degrees = generator.uniform([-90, -180], [90, 180], (n_samples, 2))
        return (degrees if metric == "geo" else np.radians(degrees)).astype(dtype)
    rows = make_samples(kind, n_samples, n_features, dtype, seed)
    return np.round(rows / 2) if metric.startswith("hamming") else rows


def fit_metric_params(metric, rows):
    """Return the parameters of `metric`, including those that an estimator fits to `rows`."""
    rows = rows.astype(float)
    if metric == "mahalanobis":
        return {"VI": np.linalg.inv(np.cov(rows.T))}
    return {"V": rows.var(axis=0, ddof=1)} if metric == "seuclidean" else METRICS[metric]


def compute_distances(X, Y, metric="euclidean", **parameters):
    """Return float64 reference distances.

    Use SciPy, unless it lacks `metric` or its formula loses precision to cancellation.
    """
    X = np.asarray(X, float)
    Y = np.asarray(Y, float)
    if metric in ("geo", "haversine"):
        X, Y = (_convert_to_unit_vectors(np.radians(A) if metric == "geo" else A) for A in (X, Y))
        return compute_distances(X, Y, "angular") * (6_371_008.8 if metric == "geo" else 1)
    if metric == "correlation":
        X, Y = (A - A.mean(axis=1, keepdims=True) for A in (X, Y))
    if metric in ("cosine", "correlation", "angular"):
        X, Y = (A / np.linalg.norm(A, axis=1, keepdims=True) for A in (X, Y))
        chords = cdist(X, Y)
        return 2 * np.arctan2(chords, cdist(X, -Y)) if metric == "angular" else chords**2 / 2
    if metric == "hamming_count":
        return np.round(cdist(X, Y, "hamming") * X.shape[1])
    return cdist(X, Y, {"manhattan": "cityblock"}.get(metric, metric), **parameters)


def compute_minkowski(X, Y, p):
    """Return Minkowski distances, scaling each pair so that no power overflows or underflows."""
    differences = np.abs(X[:, None].astype(float) - Y)
    max_abs = differences.max(axis=2, keepdims=True)
    ratios = np.divide(differences, max_abs, np.zeros_like(differences), where=max_abs > 0)
    return max_abs[..., 0] * (ratios**p).sum(axis=2) ** (1 / p)


def _convert_to_unit_vectors(radians):
    lat, lon = radians.T
    cos_lat = np.cos(lat)
    return np.column_stack([cos_lat * np.cos(lon), cos_lat * np.sin(lon), np.sin(lat)])


def get_atol(metric):
    """Return the absolute tolerance, which is nonzero if `metric` transforms the samples."""
    if metric in ("cosine", "correlation", "angular", "haversine", "mahalanobis", "seuclidean"):
        return 1e-14
    return 1e-7 if metric == "geo" else 0


def assert_nearest(labels, distances):
    """Assert that each label minimizes its row of `distances`, with exact ties broken by index."""
    actual = distances[np.arange(len(labels)), labels]
    np.testing.assert_allclose(actual, distances.min(axis=1), rtol=1e-13, atol=1e-15)
    if (distances == np.round(distances)).all():
        np.testing.assert_array_equal(labels, distances.argmin(axis=1))


def select_radius(distances, fraction):
    """Return a radius near the `fraction` quantile of `distances`, midway between two of them."""
    values = np.unique(distances)
    values = values[np.append(True, np.diff(values) > 1e-9 * values[1:])]
    index = min(np.searchsorted(values, np.quantile(distances, fraction)), len(values) - 2)
    return values[index : index + 2].mean()
