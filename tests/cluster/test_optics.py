import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal

from gpucluster import OPTICS
from tests.support.data import compute_distances, make_samples, select_radius

pytestmark = [
    pytest.mark.usefixtures("small_cells"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def assert_valid_ordering(backend, model, distances, min_samples, max_eps):
    """Assert that each step of `ordering_` visits an unvisited sample of minimum reachability."""
    ordering, actual, predecessors = map(
        backend.get, (model.ordering_, model.reachability_, model.predecessor_)
    )
    distances = np.where(distances <= max_eps, distances, np.inf)
    core_distances = np.sort(distances, axis=1)[:, min_samples - 1]
    assert_allclose(backend.get(model.core_distances_), core_distances, 1e-12)
    expected = np.full(len(core_distances), np.inf)
    is_unvisited = np.ones(len(core_distances), bool)
    for row in ordering:
        assert is_unvisited[row]
        assert actual[row] == pytest.approx(expected[row], 1e-12) == expected[is_unvisited].min()
        if (predecessor := predecessors[row]) >= 0:
            assert not is_unvisited[predecessor]
            reachability = max(core_distances[predecessor], distances[predecessor, row])
            assert reachability == pytest.approx(actual[row], 1e-12)
        is_unvisited[row] = False
        expected = np.minimum(expected, np.maximum(core_distances[row], distances[row]))


@pytest.mark.parametrize("fraction", [None, 0.03])
@pytest.mark.parametrize(
    ("kind", "n_features"), [("blobs", 2), ("lattice", 2), ("duplicates", 3), ("blobs", 10)]
)
def test_each_step_visits_sample_of_minimum_reachability(backend, kind, n_features, fraction):
    backend.skip_if_interpreted(n_features > 2)
    X = make_samples(kind, backend.select_size(500, 50), n_features)
    distances = compute_distances(X, X)
    max_eps = select_radius(distances, fraction) if fraction else np.inf
    model = OPTICS(min_samples=6, max_eps=max_eps).fit(backend.put(X))
    assert_valid_ordering(backend, model, distances, 6, max_eps)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"xi": 0.02, "min_cluster_size": 0.03},
        {"predecessor_correction": False},
        {"max_eps": 0.6},
        {"cluster_method": "dbscan", "eps": 0.5},
    ],
    ids=str,
)
def test_matches_scikit_learn(options):
    X = make_samples("blobs", 600, 2)
    actual = OPTICS(**options).fit(X)
    expected = sklearn.cluster.OPTICS(**options).fit(X)
    for name in ("core_distances_", "reachability_", "ordering_", "predecessor_", "labels_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-12, err_msg=name)
    if "eps" not in options:
        assert_array_equal(actual.cluster_hierarchy_, expected.cluster_hierarchy_)


def test_each_component_starts_with_infinite_reachability():
    X = make_samples("separated", 300, 2) / 1000
    for metric, max_eps in (("euclidean", 0.01), ("geo", 1000)):
        model = OPTICS(max_eps=max_eps, metric=metric, cluster_method="dbscan").fit(X)
        assert np.isinf(model.reachability_).sum() == 6 and set(model.labels_) == set(range(6))


def test_no_valley_gives_an_empty_hierarchy(fast_backend):
    model = OPTICS(max_eps=0.5).fit(fast_backend.put(np.arange(20.0)[:, None]))
    assert fast_backend.get(model.cluster_hierarchy_).shape == (0, 2)
    assert_array_equal(fast_backend.get(model.labels_), -1)
