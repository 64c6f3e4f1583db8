import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import gpucluster
from gpucluster import pairwise_distances
from tests.support.data import (
    DATASET_KINDS,
    METRICS,
    compute_distances,
    fit_metric_params,
    get_atol,
    make_metric_samples,
    make_samples,
)

TOLERANCES = {"float32": 1e-4, "float64": 1e-12}


def run_pairwise(backend, X, Y=None, metric="euclidean", **parameters):
    return backend.get(pairwise_distances(backend.put(X), backend.put(Y), metric, **parameters))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("metric", METRICS)
def test_metric_matches_float64_reference(backend, metric, dtype):
    X = make_metric_samples(metric, 37, 11, dtype)
    Y = make_metric_samples(metric, 70, 11, dtype, seed=1)
    actual = run_pairwise(backend, X, Y, metric, **METRICS[metric])
    expected = compute_distances(X, Y, metric, **fit_metric_params(metric, np.vstack([X, Y])))
    assert actual.dtype == dtype
    assert_allclose(actual, expected, TOLERANCES[dtype], get_atol(metric))


@pytest.mark.parametrize("metric", METRICS)
def test_identical_rows_have_zero_distance(backend, metric):
    X = make_metric_samples(metric, 40, 20, "float32")
    parameters = fit_metric_params(metric, X)
    assert not np.diag(run_pairwise(backend, X, None, metric, **parameters)).any()
    assert run_pairwise(backend, X[7:8], X, metric, **parameters)[0, 7] == 0


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("n_features", [1, 3, 17, 200])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_ill_conditioned_data_matches_reference(backend, kind, n_features, dtype):
    backend.skip_if_interpreted(n_features == 200 and kind != "blobs")
    X = make_samples(kind, backend.select_size(150, 50), n_features, dtype)
    for metric in ("euclidean", "sqeuclidean"):
        expected = compute_distances(X[:20], X[10:], metric)
        assert_allclose(run_pairwise(backend, X[:20], X[10:], metric), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_high_dimensional_data_matches_reference(fast_backend, metric):
    X = make_samples("blobs", 70, 4096, "float32")
    assert_allclose(
        run_pairwise(fast_backend, X, X[:3], metric), compute_distances(X, X[:3], metric), 1e-4
    )


@pytest.mark.parametrize("scale", [1e-30, 1e-18, 1e18, 1e30])
@pytest.mark.parametrize("n_features", [2, 12])
def test_squares_outside_float32_range_match_reference(backend, scale, n_features):
    X = (make_samples("blobs", 30, n_features) * scale).astype(np.float32)
    assert_allclose(run_pairwise(backend, X[:9], X[9:]), compute_distances(X[:9], X[9:]), 1e-4)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 1.7, 2, 40, np.inf])
def test_minkowski_matches_scipy(backend, p):
    X = make_samples("separated", 20, 4, "float32")
    expected = cdist(X.astype(float), X.astype(float), "minkowski", p=p)
    assert_allclose(run_pairwise(backend, X, None, "minkowski", p=p), expected, 1e-4)


def test_small_differences_do_not_cancel(backend):
    X = np.ones((1, 1000), np.float32)
    Y = np.full((1, 1000), 1.001, np.float32)
    assert run_pairwise(backend, X, Y)[0, 0] == pytest.approx(0.031624, rel=1e-4)


def test_geo_uses_degrees_and_haversine_uses_radians(backend):
    coordinates = np.array([[57.70, 11.95], [57.63, 16.28], [-57.70, -168.05]])
    meters = run_pairwise(backend, coordinates, None, "geo")
    assert meters[0, 1] == pytest.approx(257_600, abs=50)
    assert meters[0, 2] == pytest.approx(np.pi * 6_371_008.8, rel=1e-13)
    radians = np.radians(coordinates[:2])
    assert_allclose(run_pairwise(backend, radians, None, "haversine"), haversine_distances(radians))
    with pytest.raises(ValueError, match=r"row 0 .*metric='geo'"):
        run_pairwise(backend, coordinates, None, "haversine")


def test_geo_resolves_one_meter_in_float32(backend):
    coordinates = np.array([[57.70, 11.95], [57.70001, 11.95]], np.float32)
    assert_allclose(
        run_pairwise(backend, coordinates, None, "geo"),
        compute_distances(coordinates, coordinates, "geo"),
        1e-6,
    )


def test_zero_norm_rows_are_orthogonal_to_other_rows(backend):
    X = np.array([[0.0, 0, 0], [1, 2, 4], [0, 0, 0], [0.1, 0.1, 0.1]])
    assert_array_equal(run_pairwise(backend, X, None, "cosine")[0], [0, 1, 1, 1])
    assert_array_equal(run_pairwise(backend, X, None, "correlation")[3], [1, 1, 1, 0])
    assert_allclose(run_pairwise(backend, X[:1], X, "angular")[0], np.pi / 2, 1e-15)


def test_hamming_count_accepts_strings_of_equal_length():
    assert pairwise_distances(["1111"], ["1001", "1111"], "hamming_count").tolist() == [[2, 0]]
    assert pairwise_distances(["聚类", "分类"], metric="hamming_count")[0, 1] == 1
    with pytest.raises(ValueError, match="row 1 has 3"):
        pairwise_distances(["1111", "100"], metric="hamming_count")


def test_mixed_dtypes_promote_to_float64(backend):
    X = make_samples("blobs", 9, 12, "float32")
    Y = make_samples("blobs", 9, 12, "float64")
    assert_allclose(run_pairwise(backend, X, Y), compute_distances(X, Y), 1e-12)


def test_mahalanobis_is_invariant_to_feature_scale():
    X = make_samples("blobs", 50, 5)
    expected = compute_distances(X, X, "mahalanobis", **fit_metric_params("mahalanobis", X))
    actual = pairwise_distances(X * np.logspace(-8, 8, 5), metric="mahalanobis")
    assert_allclose(actual, expected, 1e-11)


def test_result_is_independent_of_threads_and_memory_budget(tuned_backend):
    X = make_samples("blobs", 700, 40, "float32")
    with gpucluster.config(threads=1):
        expected = run_pairwise(tuned_backend, X)
    with gpucluster.config(threads=5, memory="3MB"):
        assert_array_equal(run_pairwise(tuned_backend, X), expected)


def test_matrix_larger_than_memory_raises():
    with pytest.raises(MemoryError, match=r"1,000,000 × 1,000,000 distance matrix needs 8.0 TB"):
        pairwise_distances(np.zeros((10**6, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "euclid"}, "metric must be one of"),
        ({"p": 3}, "no parameter 'p'"),
        ({"metric": "minkowski", "p": 0}, "p must be a number > 0"),
        ({"Y": np.ones((2, 2))}, "X has 3 features, but Y has 2"),
        ({"Y": [[1, 2, 3], [1, np.nan, 3]]}, "Y contains NaN, first in row 1, column 1"),
        ({"metric": "geo"}, "requires 2 columns"),
        ({"metric": "seuclidean"}, "column 2 is 0"),
        ({"metric": "mahalanobis"}, "cannot invert the covariance"),
        ({"metric": "mahalanobis", "VI": -np.eye(3)}, "positive semi-definite"),
        ({"metric": "mahalanobis", "VI": np.eye(2)}, r"shape \(3, 3\)"),
        ({"device": "gpu"}, "device must be"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances(make_samples("blobs", 9, 3) * [1, 1, 0], **arguments)
