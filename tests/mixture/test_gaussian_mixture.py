import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import gpucluster
from gpucluster import GaussianMixture
from tests.support.data import compute_distances, make_samples
from tests.support.memory import trace_memory

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_init_params(X, n_components, covariance_type):
    n_features = X.shape[1]
    precisions = {
        "full": np.tile(np.eye(n_features), (n_components, 1, 1)),
        "tied": np.eye(n_features),
        "diag": np.ones((n_components, n_features)),
        "spherical": np.ones(n_components),
    }
    return {
        "n_components": n_components,
        "covariance_type": covariance_type,
        "weights_init": np.full(n_components, 1 / n_components),
        "means_init": X[:n_components],
        "precisions_init": precisions[covariance_type],
    }


@pytest.mark.parametrize("allow_expansion", [True, False])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_matches_scikit_learn_with_same_init(
    backend, covariance_type, allow_expansion, monkeypatch
):
    monkeypatch.setattr("gpucluster.mixture._gaussians._MAX_CANCELLATION", 1e7 * allow_expansion)
    X = make_samples("blobs", 600, 4) @ np.random.default_rng(0).normal(size=(4, 4))
    init_params = make_init_params(X, 4, covariance_type)
    rows = backend.put(X)
    actual = GaussianMixture(**init_params).fit(rows)
    expected = sklearn.mixture.GaussianMixture(**init_params).fit(X)
    assert (actual.n_iter_, actual.converged_) == (expected.n_iter_, expected.converged_)
    assert actual.lower_bound_ == pytest.approx(expected.lower_bound_, 1e-10)
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"):
        assert_allclose(
            backend.get(getattr(actual, name)), getattr(expected, name), 1e-7, 1e-10, err_msg=name
        )
    for name in ("predict", "predict_proba", "score_samples"):
        assert_allclose(
            backend.call(getattr(actual, name), X), getattr(expected, name)(X), 1e-6, 1e-12
        )
    for name in ("score", "bic", "aic"):
        assert getattr(actual, name)(rows) == pytest.approx(getattr(expected, name)(X), 1e-10)


@pytest.mark.parametrize("reg_covar", [0.1, 1e-6])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_singleton_covariance_equals_reg_covar_in_float32(backend, covariance_type, reg_covar):
    model = GaussianMixture(2, covariance_type=covariance_type, reg_covar=reg_covar)
    model.fit(backend.put(np.array([[0], [9999]], np.float32)))
    assert_allclose(backend.get(model.covariances_), reg_covar, 1e-9)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_float32_fit_is_invariant_to_offset(covariance_type):
    X = (make_samples("blobs", 2000, 3) + 1e6).astype(np.float32)
    X_centered = X.astype(float) - 1e6
    actual, expected = (
        GaussianMixture(**make_init_params(A, 4, covariance_type)).fit(A) for A in (X, X_centered)
    )
    assert_allclose(actual.means_ - 1e6, expected.means_, atol=1e-7)
    assert_allclose(actual.covariances_, expected.covariances_, atol=1e-7)


@pytest.mark.parametrize("init", ["kmeans", "k-means++", "random", "random_from_data"])
def test_init_is_independent_of_memory_budget(fast_backend, init):
    X = np.asfortranarray(make_samples("blobs", 9000, 3))
    model = GaussianMixture(3, init_params=init, n_init=2, max_iter=5, random_state=0)
    expected = fast_backend.get(model.fit(fast_backend.put(X)).means_)
    with gpucluster.config(memory="400kB", threads=3):
        assert_allclose(fast_backend.get(model.fit(fast_backend.put(X)).means_), expected, 1e-9)


def test_default_init_recovers_separated_clusters():
    X = make_samples("separated", 600, 3)
    expected = (compute_distances(X, X) < 99).argmax(axis=1)
    assert adjusted_rand_score(GaussianMixture(6, random_state=0).fit_predict(X), expected) == 1


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_samples_match_model_moments(covariance_type):
    X = make_samples("separated", 900, 2, n_centers=2) @ [[1, 2], [0, 1]]
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(X)
    rows, components = model.sample(40_000)
    refitted = GaussianMixture(
        2, covariance_type=covariance_type, means_init=model.means_, random_state=0
    ).fit(rows)
    assert_array_equal(refitted.predict(rows), components)
    assert_allclose(refitted.covariances_, model.covariances_, 0.05)


def test_warm_start_continues_previous_fit():
    X = make_samples("blobs", 500, 2)
    model = GaussianMixture(4, max_iter=3, tol=0, warm_start=True, random_state=0)
    with pytest.warns(ConvergenceWarning):
        model.fit(X).fit(X)
    assert_allclose(
        model.means_, GaussianMixture(4, max_iter=6, tol=0, random_state=0).fit(X).means_
    )


def test_fit_does_not_allocate_full_responsibility_matrix():
    X = make_samples("blobs", 200_000, 2)
    with trace_memory() as get_peak_bytes, gpucluster.config(threads=2):
        GaussianMixture(max_iter=2, **make_init_params(X, 100, "full")).fit(X)
        assert get_peak_bytes() < len(X) * 100 * 8 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reg_covar": 0}, "collapsed"),
        ({"weights_init": [0.5, 0.6]}, "sum to 1"),
        ({"means_init": [[0, 0]]}, r"shape \(2, 2\)"),
        ({"precisions_init": -np.ones((2, 2, 2))}, "positive definite"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(2, **options).fit([[0, 0], [0, 0], [1, 1]])


@pytest.mark.parametrize("name", ["covariances_", "precisions_", "precisions_cholesky_"])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_scoring_uses_assigned_attributes(covariance_type, name):
    X = make_samples("blobs", 200, 3)
    expected = sklearn.mixture.GaussianMixture(2, covariance_type=covariance_type).fit(X)
    unfitted = GaussianMixture(2, covariance_type=covariance_type)
    for model in (unfitted, clone(unfitted).fit(3 * X)):
        for attribute in ("weights_", "means_", name):
            setattr(model, attribute, getattr(expected, attribute))
        assert_allclose(model.score_samples(X), expected.score_samples(X), 1e-10)
        assert model.bic(X) == pytest.approx(expected.bic(X))
