"""Each path of the distance matrix is within its tolerance of float64 brute force."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpucluster._arrays.devices import HOST, to_host
from gpucluster._distance.reductions import SUM_OF_SQUARES, SumOfAbsolutes
from gpucluster._kernels import portable
from gpucluster._kernels.interface import MATRIX_TOLERANCE
from gpucluster._search.affine import fit_affine_transform

METRICS = {
    "euclidean": (SUM_OF_SQUARES, True),
    "sqeuclidean": (SUM_OF_SQUARES, False),
    "cityblock": (SumOfAbsolutes(), False),
}


@contextlib.contextmanager
def prepare_operands():
    """Convert or transpose the operands of a small matrix, as those of a large one are."""
    with (
        mock.patch("gpucluster._kernels.cuda.matrix.products._CONVERSION_MIN_TERMS", 0),
        mock.patch("gpucluster._kernels.cuda.matrix.differences._TRANSPOSE_MIN_TERMS", 0),
    ):
        yield


def compute_matrix(device, X, Y, metric, dtype=np.float32, is_exact=False):
    from gpucluster._kernels import cuda

    affine = fit_affine_transform(Y, float(max(np.abs(X).max(), np.abs(Y).max())), device)
    out = device.empty((len(X), len(Y)), dtype)
    rows = device.put(X)
    reduction, root = METRICS[metric]
    operands = (rows, rows if Y is X else device.put(Y))
    cuda.fill_distance_matrix(*operands, reduction, None if is_exact else affine, root, 1.0, out)
    return to_host(out)


def assert_matches_brute_force(device, X, Y, metric, dtype=np.float32):
    actual = compute_matrix(device, X, Y, metric, dtype)
    assert_allclose(actual, cdist(X, Y, metric), MATRIX_TOLERANCE[actual.itemsize])


def make_clusters(n_samples, n_features, dtype=np.float32):
    """Return clusters whose radii span the range in which cancellation begins to matter."""
    generator = np.random.default_rng(0)
    labels = generator.integers(24, size=n_samples)
    noise = generator.normal(size=(n_samples, n_features)) * 0.6 ** labels[:, None]
    return (generator.normal(size=(24, n_features))[labels] + noise + 50).astype(dtype)


def launch_kernels(device):
    X = make_clusters(260, 40)
    with prepare_operands():
        compute_matrix(device, X[:130], X[:130], "euclidean")
        compute_matrix(device, X[:9, :5], X[:, :5], "euclidean")
        compute_matrix(device, X[:9, :5], X[:, :5], "euclidean", np.float64)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize(
    ("metric", "shape", "dtypes"),
    [
        ("euclidean", (131, 133, 40), ("f4", "f4")),
        ("cityblock", (11, 260, 6), ("f4", "f4")),
        *(
            pytest.param(metric, shape, dtypes, marks=pytest.mark.gpu)
            for metric, shape, dtypes in [
                ("sqeuclidean", (1100, 140, 9), ("f4", "f4")),
                ("sqeuclidean", (130, 200, 100), ("f8", "f4")),
                ("euclidean", (130, 130, 1536), ("f4", "f4")),
                ("euclidean", (130, 200, 70), ("f8", "f8")),
                ("euclidean", (75, 600, 5), ("f4", "f4")),
                ("cityblock", (70, 3, 2500), ("f4", "f4")),
            ]
        ),
    ],
    ids=str,
)
def test_matrix_matches_brute_force(cuda_backend, metric, shape, dtypes, is_prepared):
    X = make_clusters(max(shape[:2]), shape[2], dtypes[0])
    with prepare_operands() if is_prepared else contextlib.nullcontext():
        operands = (X[: shape[0]], X[-shape[1] :])
        assert_matches_brute_force(cuda_backend.device, *operands, metric, dtypes[1])


@pytest.mark.parametrize("n_features", [3, 20])
def test_distances_whose_squares_underflow_are_recomputed(cuda_backend, n_features):
    X = np.random.default_rng(0).normal(size=(12, n_features))
    X *= 10.0 ** np.array([9, 9, 0, 0, -9, -9, -15, -15, -22, -22, -28, -28])[:, None]
    X = X.astype(np.float32)
    assert_matches_brute_force(cuda_backend.device, X, X, "euclidean")


@pytest.mark.parametrize("n_features", [3, 20])
def test_rows_beyond_the_transforms_range_are_recomputed(cuda_backend, monkeypatch, n_features):
    X = np.random.default_rng(0).normal(size=(6, n_features)).astype(np.float32)
    affine = fit_affine_transform(X, 4.0, cuda_backend.device)
    monkeypatch.setitem(globals(), "fit_affine_transform", lambda *_: affine)
    X[:2] *= 1e15
    assert_matches_brute_force(cuda_backend.device, X, X, "euclidean")


def test_rounding_errors_of_one_sign_stay_within_tolerance(truncating_interpreter):
    """Each row is constant, so all of its features round alike. The origin is 0."""
    values = np.concatenate([1.0004882 * 1.02 ** np.arange(24), np.zeros(25)])
    X = np.repeat(values[:, None], 64, axis=1).astype(np.float32)
    assert_matches_brute_force(HOST, X[:24:4], X, "sqeuclidean")


@pytest.mark.parametrize("n_features", [5, 19])
def test_matrix_without_transform_has_exact_bits(cuda_backend, n_features):
    X = make_clusters(20, n_features, np.float64)
    expected = np.empty((20, 20))
    portable.fill_distance_matrix(X, X, SUM_OF_SQUARES, None, True, 1.0, expected)
    actual = compute_matrix(cuda_backend.device, X, X, "euclidean", np.float64, is_exact=True)
    assert_array_equal(actual, expected)


def test_small_matrix_takes_one_launch(interpreter):
    X = np.random.default_rng(0).normal(size=(260, 16)).astype(np.float32)
    compute_matrix(HOST, X[:130], X[130:], "euclidean")
    assert len(interpreter) == 1
