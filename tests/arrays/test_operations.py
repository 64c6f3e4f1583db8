import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest
from threadpoolctl import threadpool_info

from gpucluster._arrays.devices import HOST
from gpucluster._arrays.ops import scatter
from gpucluster._arrays.sampling import draw_keyed_uniforms
from gpucluster._arrays.sorting import encode_labels, find_largest
from gpucluster._arrays.sums import compute_partial_sum, merge_partial_sums, multiply_repeatably
from gpucluster._arrays.threads import limit_blas_threads, map_parallel
from gpucluster._search.ordering import sort_by_kd_tree


@pytest.mark.parametrize("seed", range(5))
def test_sum_is_accurate_and_independent_of_order_and_chunking(seed):
    values = np.exp(np.random.default_rng(seed).normal(size=3000) * 10 * seed)
    chunks = np.split(np.sort(values), [1, 40, 2000])
    total = merge_partial_sums([compute_partial_sum(values)])
    assert total == pytest.approx(math.fsum(values), rel=1e-15)
    assert total == merge_partial_sums(map(compute_partial_sum, chunks))


@pytest.mark.parametrize("n_distinct", [3, 10**9])
def test_find_largest_matches_truncated_stable_sort(n_distinct):
    values = np.random.default_rng(0).integers(n_distinct, size=20_000).astype(float)
    for k in (1, 17, 900, 30_000):
        assert_array_equal(find_largest(values, k), np.argsort(-values, kind="stable")[:k])


def test_matrix_product_is_independent_of_batching():
    rows, matrix = np.random.default_rng(0).normal(size=(2, 90, 90))
    product = multiply_repeatably(rows, matrix)
    assert_allclose(product, rows.astype(np.longdouble) @ matrix, atol=1e-14)
    assert_array_equal(multiply_repeatably(rows[41:42], matrix)[0], product[41])


def test_keyed_draws_are_uniform_and_depend_only_on_seed_and_index():
    draws = draw_keyed_uniforms(7, 0, 50_000, HOST)
    assert kstest(draws, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.02
    assert_array_equal(draw_keyed_uniforms(7, 123, 456, HOST), draws[123:456])


def test_overlapping_blas_limits_restore_thread_count():
    expected = threadpool_info()
    first = limit_blas_threads()
    second = limit_blas_threads()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert threadpool_info() == expected


def test_map_parallel_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        map_parallel(lambda divisor: 1 / divisor, [(value,) for value in range(-50, 50)])


@pytest.mark.parametrize(
    "labels",
    [
        [3, 0, 3, 1, 0],
        [-1, 2, -1, 2],
        [-7, 2**60 + 1, 2**60],
        [True, False, True],
        [2.0, -1.0, 2.0],
    ],
)
def test_encode_labels_matches_numpy_unique(backend, labels):
    unique_labels, codes = encode_labels(backend.put(labels))
    expected = np.unique(labels, return_inverse=True)
    assert_array_equal(unique_labels, expected[0], strict=True)
    assert_array_equal(backend.get(codes), expected[1], strict=True)


@pytest.mark.parametrize("n_features", [1, 2, 3, 5])
@pytest.mark.parametrize("n_samples", [17, 1025, 5000])
def test_kd_tree_order_is_a_permutation_with_compact_leaves(
    backend, monkeypatch, n_samples, n_features
):
    monkeypatch.setattr("gpucluster._search.ordering._HOST_SUBTREE_SIZE", 2**8)
    X = np.random.default_rng(0).random((n_samples, n_features))
    with backend.device.activate():
        rows, order = map(backend.get, sort_by_kd_tree(backend.put(X), 16))
    assert_array_equal(np.sort(order), np.arange(n_samples))
    assert_array_equal(rows, X[order])
    # Disjoint bounding boxes in the unit cube have a total volume of at most 1.
    leaves = np.split(rows, range(16, n_samples, 16))
    assert sum(np.ptp(leaf, axis=0).prod() for leaf in leaves) <= 1


@pytest.mark.parametrize("reduction", ["minimum", "maximum"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_scatter_matches_numpy_exactly(backend, reduction, dtype):
    generator = np.random.default_rng(0)
    values = (generator.normal(size=300) * 1e15).astype(dtype)
    if dtype == "float64":
        values[:6] = np.inf, -np.inf, 1e300, -1e300, 5e-324, -5e-324
    indices = generator.integers(90, size=300)
    expected = values[::3].copy()
    actual = backend.put(expected.copy())
    with backend.device.activate():
        scatter(reduction, actual, backend.put(indices), backend.put(values))
    getattr(np, reduction).at(expected, indices, values)
    assert_array_equal(backend.get(actual), expected)
