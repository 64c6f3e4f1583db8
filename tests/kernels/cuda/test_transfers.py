"""A GPU is idle after each synchronization, so an iteration may synchronize only a few times."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from gpucluster import DBSCAN, HDBSCAN, AgglomerativeClustering, GaussianMixture, KMeans
from gpucluster._search.block_index import BlockIndex
from tests.kernels.cuda.transfers import JOBS, N_SAMPLES, profile_device, profile_job, to_device
from tests.support.data import make_samples


@pytest.fixture
def synchronizations():
    with profile_device() as profile:
        yield profile.synchronizations


@pytest.mark.parametrize("name", JOBS)
def test_values_transferred_per_sample(name):
    profile = profile_job(name)
    _, max_values_per_sample = JOBS[name]
    assert profile.n_operations
    assert sum(profile.synchronizations) + profile.n_uploaded < max_values_per_sample * N_SAMPLES


def test_synchronizations_per_lloyd_iteration(synchronizations):
    X = make_samples("uniform", 8000, 5)
    counts = []
    for max_iter in (3, 13):
        synchronizations.clear()
        model = KMeans(20, init=X[:20], max_iter=max_iter, tol=0).fit(to_device(X))
        assert model.n_iter_ == max_iter and max(synchronizations) < len(X) / 10
        counts.append(len(synchronizations))
    assert 0 < counts[1] - counts[0] <= 10 * 5


def test_synchronizations_per_em_iteration(synchronizations):
    X = make_samples("uniform", 3000, 3)
    counts = []
    for max_iter in (2, 12):
        synchronizations.clear()
        with pytest.warns(ConvergenceWarning):
            GaussianMixture(4, init_params="random", max_iter=max_iter, tol=0).fit(to_device(X))
        counts.append(len(synchronizations))
    assert counts[1] - counts[0] == 10


@pytest.mark.parametrize("model", [DBSCAN(0.03), HDBSCAN(), AgglomerativeClustering()], ids=str)
def test_synchronizations_between_searches(synchronizations, monkeypatch, model):
    """A search is one launch on a GPU, so only the synchronizations outside it are counted."""
    counts = []
    run_search = BlockIndex._run_search

    def run_unrecorded_search(*arguments):
        n_before = len(synchronizations)
        result = run_search(*arguments)
        del synchronizations[n_before:]
        counts.append(n_before)
        return result

    monkeypatch.setattr(BlockIndex, "_run_search", run_unrecorded_search)
    clone(model).fit(to_device(make_samples("uniform", 3000, 2)))
    assert 3 <= len(counts) <= 25 and np.diff(counts).max() <= 20


def test_seeding_transfers_do_not_grow_with_n_samples(synchronizations):
    totals = []
    for n_samples in (10_000, 80_000):
        synchronizations.clear()
        KMeans(4, max_iter=12, random_state=0).fit(to_device(make_samples("uniform", n_samples, 2)))
        totals.append(sum(synchronizations))
    assert totals[1] < 1.3 * totals[0]
