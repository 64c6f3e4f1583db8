"""The backend depends on the job's size and on whether Numba is loaded, and on nothing earlier."""

import types

import numpy as np
import pytest

import gpucluster
from gpucluster._kernels import portable, selection
from tests.support.processes import run_python


def test_small_jobs_do_not_add_up_to_a_large_one():
    code = """
        import sys, numpy as np, gpucluster
        X = np.random.default_rng(0).random((1000, 4))
        for _ in range(40):
            model = gpucluster.KMeans(8, random_state=0).fit(X)
            gpucluster.DBSCAN(0.1).fit(X)
        print(model.kernels_, "numba" in sys.modules)
        large = np.tile(X, (500, 1))
        print(gpucluster.KMeans(64, init=X[:64]).fit(large).kernels_, model.fit(X).kernels_)
    """
    assert run_python(code) == "portable False\ncpu cpu"


@pytest.mark.parametrize(
    ("step", "model"),
    [
        ("update_sums", gpucluster.KMeans(2)),
        ("compute_batch_moments", gpucluster.GaussianMixture(2)),
        ("build_tree", gpucluster.DBSCAN()),
    ],
)
def test_a_backend_can_override_a_step(step, model, monkeypatch):
    def override(*arguments):
        raise NotImplementedError(step)

    backend = types.SimpleNamespace(**vars(portable), **{step: override})
    monkeypatch.setattr(selection, "get_tuned_backend", lambda device: backend)
    with gpucluster.config(kernels="tuned"), pytest.raises(NotImplementedError, match=step):
        model.fit(np.arange(20.0).reshape(10, 2))
