import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.metrics import adjusted_rand_score

from gpucluster import HDBSCAN
from tests.support.data import DATASET_KINDS, compute_distances, make_samples

pytestmark = [
    pytest.mark.usefixtures("small_cells"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def compute_mutual_reachability(X, min_samples):
    distances = compute_distances(X, X)
    core_distances = np.sort(distances, axis=1)[:, min_samples - 1]
    return np.maximum(distances, np.maximum(core_distances[:, None], core_distances))


@pytest.mark.parametrize("n_features", [2, 10])
@pytest.mark.parametrize("kind", DATASET_KINDS)
def test_spanning_tree_is_minimal(backend, kind, n_features):
    backend.skip_if_interpreted(kind != "blobs")
    X = make_samples(kind, backend.select_size(700, 50), n_features)
    heights = HDBSCAN(5).fit(backend.put(X)).linkage_[:, 2]
    # SciPy treats a weight of 0 as a missing edge, so use the 1-based ranks of the weights.
    weights, ranks = np.unique(compute_mutual_reachability(X, 5), return_inverse=True)
    tree = minimum_spanning_tree(ranks.reshape(len(X), -1) + 1.0)
    assert_allclose(heights, weights[np.sort(tree.data).astype(int) - 1], 1e-13)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_samples": 5, "metric": "manhattan"},
        {"max_cluster_size": 400},
        {"alpha": 1.3},
        {"allow_single_cluster": True},
        {"cluster_selection_method": "leaf", "min_cluster_size": 150},
    ],
    ids=str,
)
def test_matches_scikit_learn(options):
    X = make_samples("blobs", 2000, 3)
    options = {"min_cluster_size": 30, "store_centers": "both"} | options
    actual = HDBSCAN(**options).fit(X)
    expected = sklearn.cluster.HDBSCAN(**options).fit(X)
    expected_total = expected._single_linkage_tree_["value"].sum()
    assert actual.linkage_[:, 2].sum() == pytest.approx(expected_total, 1e-12)
    assert adjusted_rand_score(actual.labels_, expected.labels_) >= 0.99
    assert np.quantile(np.abs(actual.probabilities_ - expected.probabilities_), 0.95) < 0.02
    for name in ("centroids_", "medoids_"):
        assert_allclose(
            np.sort(getattr(actual, name), axis=0),
            np.sort(getattr(expected, name), axis=0),
            atol=0.05,
        )
    assert adjusted_rand_score(actual.dbscan_clustering(0.9), expected.dbscan_clustering(0.9)) == 1


@pytest.mark.parametrize("method", ["eom", "leaf"])
def test_cluster_selection_epsilon_merges_clusters(method):
    X = np.concatenate([start + np.linspace(0, 1, 30) for start in (0, 3, 20, 26)])[:, None]
    for epsilon, expected in (
        (1, [0, 1, 2, 3]),
        (3, [0, 0, 1, 2]),
        (6, [0, 0, 1, 1]),
        (99, [0, 0, 1, 1]),
    ):
        model = HDBSCAN(20, 3, epsilon, cluster_selection_method=method)
        assert_array_equal(model.fit_predict(X), np.repeat(expected, 30))


@pytest.mark.parametrize("epsilon", [0, 1.0])
def test_single_cluster_matches_scikit_learn(epsilon):
    X = make_samples("blobs", 500, 2, n_centers=1)
    options = {
        "min_cluster_size": 100,
        "allow_single_cluster": True,
        "cluster_selection_epsilon": epsilon,
    }
    assert_array_equal(
        HDBSCAN(**options).fit_predict(X), sklearn.cluster.HDBSCAN(**options).fit_predict(X)
    )
    assert (HDBSCAN(100).fit_predict(X) == -1).all()


@pytest.mark.parametrize("kind", ["blobs", "lattice", "duplicates"])
@pytest.mark.parametrize("method", ["eom", "leaf"])
def test_result_is_independent_of_row_order(fast_backend, kind, method):
    X = make_samples(kind, fast_backend.reduce_if_simulated(1500, 3), 2)
    permutation = np.random.default_rng(0).permutation(len(X))
    original, permuted = (
        HDBSCAN(6, cluster_selection_method=method).fit(fast_backend.put(A))
        for A in (X, X[permutation])
    )
    labels = fast_backend.get(original.labels_)
    probabilities = fast_backend.get(original.probabilities_)
    assert labels.max() > 1
    assert adjusted_rand_score(labels[permutation], fast_backend.get(permuted.labels_)) == 1
    assert_array_equal(probabilities[permutation], fast_backend.get(permuted.probabilities_))
    assert ((probabilities > 0) == (labels >= 0)).all() and probabilities.max() == 1


def test_dbscan_clustering_cut_distance_is_inclusive():
    model = HDBSCAN(2).fit([[0.0], [1.0], [2.0]])
    assert model.dbscan_clustering(1.0, 2).tolist() == [0, 0, 0]
