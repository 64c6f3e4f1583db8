"""The fused steps of k-means, against float64 brute force and the portable steps."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import gpucluster
from gpucluster._arrays.devices import HOST, to_host
from gpucluster._arrays.ranges import measure_range
from gpucluster._arrays.sampling import find_top_priorities
from gpucluster._arrays.sums import FixedPoint, compute_partial_sum, merge_partial_sums
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._distance.spherical import has_zero_norm, normalize_samples
from gpucluster._kernels import portable
from gpucluster._kernels.interface import AffineTransform, AssignmentState, Bounds, WeightedRows
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.means import move_centers

KINDS = ["blobs", "lattice", "far groups", "outliers", "tiny", "huge", "duplicates"]


def make_rows(kind, n_samples, n_features, dtype="float32", n_blobs=12):
    generator = np.random.default_rng(n_features)
    X = generator.normal(size=(n_samples, n_features))
    X += generator.normal(0, 8, (n_blobs, n_features))[np.arange(n_samples) % n_blobs]
    if kind == "lattice":
        X = np.round(X / 6)
    elif kind == "far groups":
        X[::2] += 1e5
    elif kind == "outliers":
        X[3::37] *= 1e12
    elif kind == "duplicates":
        X = X[np.arange(n_samples) % 9]
    exponent = {"tiny": -1, "huge": 1}.get(kind, 0) * (33 if dtype == "float32" else 100)
    return (X * 10.0**exponent).astype(dtype)


def enable_pruning():
    module = "gpucluster._kernels.cuda.kmeans.searches"
    return mock.patch.multiple(
        module, _PRUNING_MIN_OPERATIONS=0, _MIN_SAMPLES_PER_CLUSTER=1, _GROUPING_MIN_CLUSTERS=10
    )


def run_updates(device, X, all_centers, affine=None):
    """Yield the host bounds after each of `all_centers`, and the scale of their distances."""
    from gpucluster._kernels import cuda

    rows = device.put(X)
    if affine is None:
        affine = fit_affine_transform(rows, float(np.abs(X).max()) * 2)
    bounds = Bounds(*(device.put(np.zeros(len(X), dtype)) for dtype in ("i4", "f4", "f4")))
    state = AssignmentState(affine, bounds, cuda, {})
    previous = None
    for centers in map(device.put, all_centers):
        with enable_pruning():
            cuda.update_labels(rows, centers, previous, state)
        previous = centers
        yield Bounds(*(np.array(to_host(array)) for array in bounds)), affine.scale


def compute_exact_rdists(X, centers):
    rows, columns = np.divmod(np.arange(len(X) * len(centers)), len(centers))
    rdists = portable.compute_paired_rdist(X, rows, centers, columns, SUM_OF_SQUARES)
    return rdists.reshape(len(X), -1)


def assert_bounds_hold(device, X, all_centers, affine=None):
    """Return the last bounds, and the two distances that they bound."""
    for centers, (bounds, scale) in zip(
        all_centers, run_updates(device, X, all_centers, affine), strict=True
    ):
        assert_array_equal(bounds.labels, compute_exact_rdists(X, centers).argmin(axis=1))
        first, second = np.sort(cdist(X, centers) * scale, axis=1)[:, :2].T
        assert (bounds.upper >= first).all() and (bounds.lower <= second).all()
    return bounds, first, second


def make_moving_centers(X, n_clusters, n_steps):
    """Return the centers of Lloyd's iterations from the first samples."""
    all_centers = [X[:n_clusters].copy()]
    for _ in range(n_steps):
        labels = compute_exact_rdists(X, all_centers[-1]).argmin(axis=1)
        centers = all_centers[-1].copy()
        for label in np.unique(labels):
            centers[label] = X[labels == label].mean(axis=0, dtype=float)
        all_centers.append(centers)
    return all_centers


def launch_kernels(device):
    from gpucluster._kernels import cuda

    for n_features, dtype in [(3, "float32"), (128, "float32"), (768, "float32"), (20, "float64")]:
        X = make_rows("blobs", 24, n_features, dtype)
        list(run_updates(device, X, make_moving_centers(X, 12, 1)))
        rows = device.put(X)
        labels = device.put(np.arange(24, dtype=np.int32) % 3)
        data = WeightedRows(rows, None, FixedPoint.for_range(24, 64.0, 1.0, 1e-3, 24))
        totals = cuda.update_sums(labels, data, 3, {})
        cuda.move_centers(totals, data.fixed_point, rows[:3], dtype == "float64")
        cuda.measure_range(rows, True)
        cuda.has_zero_norm(cuda.normalize_samples(rows))
    affine = fit_affine_transform(rows, 64.0)
    cuda.find_near_pairs(rows, np.arange(2), np.ones(24, np.float32), affine)
    cuda.compute_partial_sum(device.put(np.ones(3)))
    cuda.find_top_priorities(device.put(np.ones(3)), 1, 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_features", [2, 20])
def test_labels_are_exact_and_bounds_hold(cuda_backend, kind, n_features):
    n_samples, n_clusters = cuda_backend.select_size((1500, 70), (70, 20))
    X = make_rows(kind, n_samples, n_features)
    assert_bounds_hold(cuda_backend.device, X, make_moving_centers(X, n_clusters, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("n_features", "dtype"), [(1, "float64"), (8, "float32"), (9, "float64"), (130, "float32")]
)
def test_labels_are_exact_for_other_shapes(gpu, kind, n_features, dtype):
    X = make_rows(kind, 700, n_features, dtype)
    with gpu.activate():
        assert_bounds_hold(gpu, X, make_moving_centers(X, 67, 3))


@pytest.mark.parametrize("sign", [1, -1])
def test_bounds_hold_if_every_value_rounds_alike(cuda_backend, sign):
    """Each residual is RESIDUAL_RATIO of its norm, and all vectors are parallel."""
    value = 1 + (7 / 32 if sign > 0 else 25 / 32) * 2.0**-10
    X = np.full((4, 64), value, np.float32)
    centers = (value + np.array([[40], [80]]) * 2.0**-10) * np.ones((2, 64), np.float32)
    affine = AffineTransform(cuda_backend.put(np.zeros(64)), 2.0**38)
    bounds, first, second = assert_bounds_hold(
        cuda_backend.device, X, [centers.astype("f4")], affine
    )
    # Rounding down lowers the products, and so uses up the margin of the lower bound.
    margins = [bounds.upper**2 - first**2, second**2 - bounds.lower**2]
    assert (margins[sign > 0] < 0.15 * margins[sign < 0]).all()


def test_bounds_hold_if_tensor_cores_truncate(truncating_interpreter):
    """After one large product, each of the others is just below the sum's last place."""
    X = np.full((1, 8192), 1.4 * 2.0**-12, np.float16).astype(np.float32)
    X[0, 0] = 1.5
    centers = np.concatenate([X, X, X])
    centers[:, 0] = [1.5, 1.25, -1]
    bounds, _, second = assert_bounds_hold(
        HOST, X, [centers], AffineTransform(np.zeros(8192), 2.0**38)
    )
    assert 0.8 * second < bounds.lower


@pytest.mark.parametrize("fraction", [0.49, 0.51])
def test_bounds_hold_for_few_features_far_from_origin(cuda_backend, fraction):
    """The transform to float32 rounds the sample and the centers in opposite directions."""
    unit = 2.0**-23
    X = np.array([[1 + fraction * unit]])
    centers = 1 + (np.array([[20], [100]]) + 1 - fraction) * unit
    affine = AffineTransform(cuda_backend.put(np.zeros(1)), 2.0**38)
    bounds, first, second = assert_bounds_hold(cuda_backend.device, X, [centers], affine)
    assert min(bounds.upper - first, second - bounds.lower) < 0.1 * unit * affine.scale


def test_local_filter_allows_for_residuals_along_the_centers(cuda_backend):
    """The float16 copy of each sample is on the other side of the plane between two centers."""
    step = 2.0**-10
    X = np.full((32, 16), 1 + 0.45 * step, np.float32)
    X[:, 0] += 64 * step * np.tile([1, -1], 16) * 8
    centers = np.full((16, 16), 1 + 0.3 * step, np.float32)
    centers[:2, 1:] += np.array([[-1], [1]]) * 32 * step
    centers[2:] += 10 * np.arange(1, 15)[:, None]
    affine = AffineTransform(cuda_backend.put(np.zeros(16)), 2.0**32)
    bounds, _, _ = assert_bounds_hold(
        cuda_backend.device, X, [centers[[1, 0, *range(2, 16)]], centers], affine
    )
    assert (bounds.labels == 1).all()


@pytest.mark.parametrize("n_features", [3, 40])
def test_filters_resolve_most_samples(cuda_backend, n_features):
    """Exact labels alone would not show that. A refined sample has a lower bound of 0."""
    X = make_rows("blobs", 400, n_features)
    for bounds, _ in run_updates(cuda_backend.device, X, make_moving_centers(X, 24, 1)):
        assert np.mean(bounds.lower <= 0) < 0.5


@pytest.mark.parametrize("n_features", [3, 20])
def test_two_nearest_match_brute_force(cuda_backend, n_features):
    from gpucluster._kernels import cuda

    X = make_rows("lattice", 50, n_features)
    rows = cuda_backend.put(X)
    results = cuda.find_two_nearest(rows, rows[:35], fit_affine_transform(rows, 20.0))
    rdists = compute_exact_rdists(X, X[:35])
    expected = np.argsort(rdists, axis=1, kind="stable")[:, :2]
    assert_array_equal(list(map(to_host, results)), [*expected.T, *np.sort(rdists)[:, :2].T])


def test_rows_beyond_the_budget_are_converted_in_blocks(cuda_backend):
    X = make_rows("blobs", 600, 20)
    with gpucluster.config(memory=20_000):
        assert_bounds_hold(cuda_backend.device, X, make_moving_centers(X, 4, 1))


@pytest.mark.parametrize(
    ("kind", "dtype", "is_spherical"),
    [("blobs", "float32", False), ("outliers", "float32", False), ("tiny", "float64", True)],
)
def test_sums_and_means_match_portable(cuda_backend, kind, dtype, is_spherical):
    from gpucluster._kernels import cuda

    X = make_rows(kind, 150, 21, dtype) * (1e-40 if is_spherical else 1)
    fixed_point = FixedPoint.for_range(150, np.abs(X).max(), 1.0, np.abs(X).min(), 24)
    data = WeightedRows(cuda_backend.put(X), None, fixed_point)
    cache = {}
    for n_used in (2, 4):  # of five clusters
        labels = np.arange(150, dtype=np.int32) % n_used
        totals = cuda.update_sums(cuda_backend.put(labels), data, 5, cache)
        assert_array_equal(
            to_host(totals), portable.sum_by_label(X, None, labels, None, fixed_point, 5)
        )
    actual = cuda.move_centers(totals, fixed_point, data.rows[:5], is_spherical)
    centers, shifts, weights = move_centers.__wrapped__(
        to_host(totals), fixed_point, X[:5], is_spherical
    )
    assert_array_equal(to_host(actual[0]), centers)
    assert_allclose(to_host(actual[1]), shifts, 1e-14)
    assert_array_equal(to_host(actual[2]), weights)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_range_of_magnitudes(cuda_backend, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    X = np.zeros((3000, 3), dtype)
    assert measure_range(cuda_backend.put(X), True) == (0, np.inf)
    X[[5, -1], [0, 2]] = [-tiny, -7]
    assert measure_range(cuda_backend.put(X), True) == (7, tiny)
    X[700, 1] = np.nan
    assert np.isnan(measure_range(cuda_backend.put(X), True).max_abs)


@pytest.mark.parametrize("exponent", [-1074, -1000, -31, 0, 29, 900])
def test_partial_sum_matches_portable(cuda_backend, exponent):
    generator = np.random.default_rng(0)
    values = np.ldexp(generator.random(5000), exponent + generator.integers(0, 70, 5000))
    values[:2100] *= 2.0**-40
    actual = merge_partial_sums([compute_partial_sum(cuda_backend.put(values))])
    assert actual == merge_partial_sums([compute_partial_sum.__wrapped__(values)])


@pytest.mark.parametrize("seed", [None, 2**61 + 5])
def test_top_priorities_match_portable(cuda_backend, monkeypatch, seed):
    monkeypatch.setattr("gpucluster._kernels.cuda.sampling._MAX_UNFILTERED", 0)
    weights = np.random.default_rng(0).integers(0, 50, 3000).astype(float)
    actual = find_top_priorities(cuda_backend.put(weights), seed, 20)
    order = np.argsort(-actual[0], kind="stable")[:20]
    assert len(actual[0]) < 1500
    assert_array_equal(
        [column[order] for column in actual], find_top_priorities.__wrapped__(weights, seed, 20)
    )


def test_near_pairs_outgrow_their_list(cuda_backend):
    from gpucluster._kernels import cuda

    X = make_rows("far groups", 40, 5)
    rows = cuda_backend.put(X)
    affine = fit_affine_transform(rows, 2e5)
    radii = np.full(40, 1e7 * affine.scale, np.float32)
    trials, samples, rdists = cuda.find_near_pairs(rows, np.arange(30), radii, affine)
    order = np.lexsort((trials, samples))
    assert_array_equal(rdists[order].reshape(40, 30), compute_exact_rdists(X, X[:30]))


@pytest.mark.parametrize(("n_features", "dtype"), [(1, "float32"), (75, "float32"), (7, "float64")])
def test_normalized_samples_match_portable(cuda_backend, n_features, dtype):
    X = make_rows("blobs", 6, n_features, dtype)
    X[1] = X[2, :-1] = 0
    X[3] *= np.finfo(dtype).tiny
    rows = normalize_samples(cuda_backend.put(X))
    assert_array_equal(to_host(rows), normalize_samples.__wrapped__(X))
    assert_array_equal(to_host(has_zero_norm(rows)), ~X.any(axis=1))
