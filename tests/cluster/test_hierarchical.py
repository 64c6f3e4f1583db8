import itertools

import numpy as np
import pytest
import scipy.cluster.hierarchy as sch
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score

import gpucluster
from gpucluster import AgglomerativeClustering, DivisiveClustering, linkage
from tests.support.data import (
    METRICS,
    compute_distances,
    fit_metric_params,
    make_metric_samples,
    make_samples,
)

SCIPY_METHODS = ["single", "complete", "average", "weighted", "centroid", "median", "ward"]


@pytest.fixture(autouse=True)
def force_merge_rounds(monkeypatch, small_cells):
    monkeypatch.setattr("gpucluster.cluster._hierarchical._reciprocal._MIN_MERGES_PER_ROUND", 8)


def assert_same_tree(actual, expected):
    assert_array_equal(actual[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    assert_allclose(actual[:, 2], expected[:, 2], 1e-11)


def assert_minimal_merges(matrix, distances, method, beta=-0.25):
    """Assert that each merge in the linkage `matrix` joins a closest pair under `method`."""
    n_samples = len(distances)
    members = {row: [row] for row in range(n_samples)}
    squares = distances**2
    leaf_weights = {row: np.eye(n_samples)[row] for row in range(n_samples)}
    median_rdist = {pair: squares[pair] for pair in itertools.permutations(range(n_samples), 2)}

    def compute_linkage(a, b):
        block = distances[np.ix_(members[a], members[b])]
        if method in ("single", "complete", "average"):
            return {"single": np.min, "complete": np.max, "average": np.mean}[method](block)
        if method == "weighted":
            return leaf_weights[a] @ distances @ leaf_weights[b]
        if method == "median":
            return np.sqrt(max(median_rdist[a, b], 0))
        value = np.mean(block**2)
        if method != "rms":
            value -= sum(squares[np.ix_(members[c], members[c])].mean() for c in (a, b)) / 2
        factor = 2 * block.size / sum(block.shape) if method == "ward" else 1
        return np.sqrt(max(value, 0) * factor)

    linkages = {
        pair: compute_linkage(*pair) for pair in itertools.combinations(range(n_samples), 2)
    }
    for node, (p, q, height, cluster_size) in enumerate(matrix, n_samples):
        assert height == pytest.approx(linkages[p, q], abs=1e-7) == min(linkages.values())
        members[node] = members.pop(p) + members.pop(q)
        leaf_weights[node] = (leaf_weights[p] + leaf_weights[q]) / 2
        assert cluster_size == len(members[node])
        linkages = {pair: linkages[pair] for pair in linkages if p not in pair and q not in pair}
        for k in set(members) - {node}:
            mean_square = (median_rdist[k, p] + median_rdist[k, q]) / 2
            median_rdist[k, node] = median_rdist[node, k] = mean_square + beta * median_rdist[p, q]
            linkages[k, node] = compute_linkage(k, node)


def test_single_linkage_matches_worked_example(backend):
    X = np.array([[1], [2], [5], [7], [9], [10]])
    model = AgglomerativeClustering(linkage="single").fit(backend.put(X))
    assert model.distances_.tolist() == [1, 1, 2, 2, 3]
    assert backend.get(model.labels_).tolist() == [0, 0, 1, 1, 1, 1]
    assert backend.get(model.cut(height=1)).tolist() == [0, 0, 1, 2, 3, 3]
    assert [len(set(backend.get(model.cut(k)))) for k in range(1, 7)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("n_features", [2, 10])
@pytest.mark.parametrize("method", SCIPY_METHODS)
def test_matches_scipy_without_ties(backend, method, n_features):
    X = make_samples("blobs", backend.select_size(500, 40), n_features, "float32")
    assert_same_tree(backend.call(linkage, X, method), sch.linkage(X, method))


@pytest.mark.parametrize("kind", ["offset", "outlier", "scales", "separated"])
@pytest.mark.parametrize("method", ["single", "ward", "centroid", "average"])
def test_ill_conditioned_data_matches_scipy(method, kind):
    X = make_samples(kind, 300, 3)
    assert_allclose(linkage(X, method)[:, 2], sch.linkage(X, method)[:, 2], 1e-9)


@pytest.mark.parametrize("method", SCIPY_METHODS)
def test_precomputed_distances_match_scipy(method):
    condensed = pdist(make_samples("blobs", 80, 3))
    expected = sch.linkage(condensed, method)
    original = condensed.copy()
    assert_same_tree(linkage(condensed, method), expected)
    assert_same_tree(linkage(squareform(condensed), method, "precomputed"), expected)
    assert_array_equal(condensed, original)


@pytest.mark.parametrize("method", ["single", "complete", "rms"])
@pytest.mark.parametrize("metric", METRICS)
def test_merges_are_minimal_for_each_metric(method, metric):
    X = make_metric_samples(metric, 25)
    scale = 1e6 if metric == "geo" else 1
    distances = compute_distances(X, X, metric, **fit_metric_params(metric, X)) / scale
    matrix = linkage(X, method, metric, **METRICS[metric]) / [1, 1, scale, 1]
    assert_minimal_merges(matrix, distances, method)


@pytest.mark.parametrize(
    ("kind", "n_features"), [("lattice", 2), ("lattice", 9), ("duplicates", 2), ("blobs", 3)]
)
@pytest.mark.parametrize("method", [*SCIPY_METHODS, "rms"])
def test_merges_are_minimal_for_each_method(fast_backend, method, kind, n_features):
    X = make_samples(kind, 70, n_features)
    matrix = fast_backend.call(linkage, X, method)
    assert_minimal_merges(matrix, compute_distances(X, X), method)
    assert sch.is_valid_linkage(matrix)
    assert len(sch.dendrogram(matrix, no_plot=True)["leaves"]) == 70
    assert sch.is_monotonic(matrix) or method in ("centroid", "median")


@pytest.mark.parametrize("beta", [-0.2, 0])
def test_median_merges_are_minimal_with_custom_beta(beta):
    X = make_samples("blobs", 40, 2)
    assert_minimal_merges(linkage(X, "median", beta=beta), compute_distances(X, X), "median", beta)


@pytest.mark.parametrize("n_features", [3, 21])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_tie_breaking_is_independent_of_backend(backend, metric, n_features):
    X = make_samples("lattice", 60, n_features) * 0.1 + 0.3
    with gpucluster.config(kernels="portable", memory="100kB"):
        expected = linkage(X, "complete", metric, device="cpu")
    assert_array_equal(backend.call(linkage, X, "complete", metric)[:, 2], expected[:, 2])


def test_ward_tree_is_valid_for_binary_rows_with_ties(fast_backend):
    X = np.random.default_rng(0).random((900, 20)) < 0.05
    model = AgglomerativeClustering(37).fit(fast_backend.put(X))
    assert sch.is_valid_linkage(model.linkage_) and len(set(fast_backend.get(model.labels_))) == 37
    # For any tie-breaking, the merge costs sum to the total sum of squares.
    assert np.sum(model.distances_**2) / 2 == pytest.approx(X.var(axis=0).sum() * len(X))


@pytest.mark.parametrize("method", ["ward", "centroid"])
def test_cuts_match_scipy(method):
    model = AgglomerativeClustering(linkage=method).fit(make_samples("uniform", 150, 2))
    for height in model.distances_[100::7]:
        expected = sch.fcluster(model.linkage_, height, "distance")
        assert adjusted_rand_score(model.cut(height=height), expected) == 1


@pytest.mark.parametrize(
    "options", [{"n_clusters": 5}, {"n_clusters": None, "distance_threshold": 9.0}]
)
def test_matches_scikit_learn(options):
    X = make_samples("blobs", 200, 3)
    actual = AgglomerativeClustering(**options).fit(X)
    expected = sklearn.cluster.AgglomerativeClustering(**options).fit(X)
    assert adjusted_rand_score(actual.labels_, expected.labels_) == 1
    assert actual.n_clusters_ == expected.n_clusters_
    assert_array_equal(actual.children_, expected.children_)


def test_quadratic_memory_methods_raise_before_allocating():
    X = np.zeros((10**6, 1))
    with pytest.raises(MemoryError, match=r"needs 4\.0 TB.*ward"):
        linkage(X, "average")
    with pytest.raises(MemoryError, match="bisecting"):
        DivisiveClustering().fit(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"method": "ward", "metric": "manhattan"},
            "For ward linkage, metric must be one of 'euclidean'",
        ),
        ({"method": "mean"}, "method must be one of"),
        ({"beta": 0.5}, "beta must be"),
        ({"X": np.ones(4)}, "not n\\(n-1\\)/2"),
        ({"X": -np.ones(3)}, "Negative"),
        ({"X": np.ones((1, 2))}, "requires n_samples >= 2"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        linkage(**{"X": np.eye(3)} | arguments)


def run_reference_diana(distances, members):
    """Return {cluster: diameter} for every cluster that is split."""
    if len(members) < 2:
        return {}
    remainder = list(members)
    splinter = [remainder.pop(distances[np.ix_(remainder, remainder)].sum(axis=1).argmax())]
    while len(remainder) > 1:
        differences = [
            distances[row, remainder].sum() / (len(remainder) - 1) - distances[row, splinter].mean()
            for row in remainder
        ]
        if max(differences) <= 0:
            break
        splinter.append(remainder.pop(np.argmax(differences)))
    diameters = {frozenset(members): distances[np.ix_(members, members)].max()}
    return (
        diameters
        | run_reference_diana(distances, splinter)
        | run_reference_diana(distances, remainder)
    )


def test_diana_matches_reference(backend):
    X = make_samples("blobs", 50, 3)
    model = DivisiveClustering(4).fit(backend.put(X))
    nodes = sch.to_tree(model.linkage_, rd=True)[1][50:]
    expected = run_reference_diana(compute_distances(X, X), list(range(50)))
    assert {frozenset(node.pre_order()): node.dist for node in nodes} == pytest.approx(expected)
    assert len(set(backend.get(model.labels_))) == 4


def test_diana_matches_kaufman_rousseeuw_example():
    model = DivisiveClustering(metric="precomputed").fit([2, 6, 10, 9, 5, 9, 8, 4, 5, 3])
    assert model.distances_.tolist() == [2, 3, 5, 10] and model.labels_.tolist() == [0, 0, 1, 1, 1]
    assert model.divisive_coefficient_ == pytest.approx(0.7)


def test_bisecting_recovers_blobs_and_builds_valid_tree(backend):
    X = make_samples("separated", backend.select_size(3000, 90), 3)
    model = DivisiveClustering(6, method="bisecting", random_state=0).fit(backend.put(X))
    expected = (compute_distances(X, X) < 100).argmax(axis=1)
    assert adjusted_rand_score(backend.get(model.labels_), expected) == 1
    assert sch.is_valid_linkage(model.linkage_) and sch.is_monotonic(model.linkage_)
    assert model.distances_[-1] ** 2 == pytest.approx(X.var(axis=0).sum() * len(X))
    assert len(set(backend.get(model.cut(3)))) == 3
    with pytest.raises(ValueError, match="stopped at 6"):
        model.cut(7)


@pytest.mark.parametrize("method", ["diana", "bisecting"])
def test_divisive_reaches_n_clusters_with_duplicate_rows(method):
    X = np.repeat([[0.1], [0.7]], 6, axis=0)
    assert len(set(DivisiveClustering(5, method=method).fit_predict(X))) == 5


def test_bisecting_does_not_overflow_near_float32_max():
    X = np.array([[3e38]] * 9 + [[-3e38]], np.float32)
    assert DivisiveClustering(2, method="bisecting").fit_predict(X).tolist() == [0] * 9 + [1]


@pytest.mark.parametrize("n_features", [2, 8])
def test_single_linkage_breaks_ties_by_sample_index(backend, small_cells, n_features):
    """Compare with Kruskal's algorithm on lexicographically ordered pairs."""
    X = make_samples("lattice", backend.select_size(400, 70), n_features)
    n_samples = len(X)
    distances = pdist(X)
    pairs = np.column_stack(np.triu_indices(n_samples, 1))
    nodes = np.arange(n_samples)
    expected = []
    for pair in np.argsort(distances, kind="stable"):
        left, right = sorted(nodes[pairs[pair]])
        if left != right:
            nodes[(nodes == left) | (nodes == right)] = n_samples + len(expected)
            expected.append([left, right, distances[pair]])
    assert_array_equal(backend.call(linkage, X, "single")[:, :3], expected)
