"""Behavior that DBSCAN, HDBSCAN and OPTICS share."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import gpucluster
from gpucluster import DBSCAN, HDBSCAN, OPTICS
from tests.support.data import compute_distances, make_samples

pytestmark = [
    pytest.mark.usefixtures("small_cells"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


@pytest.mark.parametrize("estimator_class", [HDBSCAN, OPTICS])
def test_precomputed_distances_match_fit_on_samples(estimator_class):
    X = make_samples("separated", 200, 2, n_centers=3)
    expected = estimator_class(min_samples=8).fit_predict(X)
    for matrix in (compute_distances(X, X), kneighbors_graph(X, 120, mode="distance")):
        model = estimator_class(min_samples=8, metric="precomputed")
        assert adjusted_rand_score(model.fit_predict(matrix), expected) == 1
    with pytest.raises(ValueError, match="must be symmetric"):
        estimator_class(metric="precomputed").fit(np.triu(compute_distances(X, X)))


@pytest.mark.parametrize("model", [DBSCAN(0.3), HDBSCAN(), OPTICS()], ids=str)
def test_labels_are_independent_of_threads_and_memory_budget(tuned_backend, model):
    X = tuned_backend.put(make_samples("blobs", 6000, 2).round(1))
    with gpucluster.config(threads=1):
        expected = tuned_backend.get(model.fit_predict(X))
    with gpucluster.config(threads=3, memory="3MB" if isinstance(model, OPTICS) else "300kB"):
        assert_array_equal(tuned_backend.get(model.fit_predict(X)), expected)
