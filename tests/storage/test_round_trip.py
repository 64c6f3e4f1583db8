"""A saved model gives the results of the original, whichever release saved it."""

import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, Normalizer, RobustScaler

import gpucluster
from gpucluster import KMeans, KNeighborsClassifier, load, save
from gpucluster.storage import FORMAT_VERSION
from tests.support.processes import run_python
from tests.support.saved_models import (
    CLASSES,
    DIRECTORY,
    MODELS,
    SAMPLES,
    assert_same_results,
    collect_results,
    make_input,
)


@pytest.fixture
def reload(tmp_path):
    def save_and_load(model):
        save(model, tmp_path / "model")
        return load(tmp_path / "model")

    return save_and_load


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(name, reload):
    X = make_input(name)
    model = clone(MODELS[name]).fit(X, CLASSES)
    loaded = reload(model)
    assert type(loaded) is type(model)
    assert set(vars(loaded)) == set(vars(model)) - {"_search", "_output_template"}
    assert_same_results(collect_results(loaded, X), collect_results(model, X))


@pytest.mark.parametrize(
    "path",
    sorted(DIRECTORY.glob("*/*.answers.npz")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_models_of_every_released_format_load(path, reload):
    name = path.name.removesuffix(".answers.npz")
    model = load(path.with_name(f"{name}.npz"))
    for loaded in (model, reload(model)):
        assert_same_results(collect_results(loaded, make_input(name)), np.load(path))


def test_every_estimator_has_a_kept_model():
    kept = {type(load(DIRECTORY / str(FORMAT_VERSION) / f"{name}.npz")).__name__ for name in MODELS}
    assert {
        name for name in gpucluster.__all__ if hasattr(getattr(gpucluster, name), "fit")
    } <= kept


@pytest.mark.parametrize("name", MODELS)
def test_the_format_has_the_keys_of_the_kept_model(name, tmp_path):
    """A private rename must change no file."""

    def list_keys(value, path=""):
        items = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(list_keys(item, f"{path}/{key}") for key, item in items))

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    save(clone(MODELS[name]).fit(make_input(name), CLASSES), tmp_path / "model")
    actual, expected = (
        json.loads(np.load(path)["manifest"].tobytes(), parse_constant=reject_constant)
        for path in (tmp_path / "model", DIRECTORY / str(FORMAT_VERSION) / f"{name}.npz")
    )
    assert list_keys(actual) == list_keys(expected)


def test_infinite_parameters_are_restored(reload):
    assert reload(gpucluster.OPTICS().fit(SAMPLES)).max_eps == np.inf


@pytest.mark.parametrize(
    ("model", "X"),
    [
        (gpucluster.NearestNeighbors(2), SAMPLES * 1e-200),
        (gpucluster.NearestNeighbors(2, p=100), SAMPLES * 1000),
        (
            gpucluster.NearestNeighbors(2, metric="precomputed"),
            gpucluster.pairwise_distances(SAMPLES),
        ),
        (gpucluster.MaxMinClustering(metric="hamming_count"), ["abc", "abd", "xyz"]),
        (gpucluster.DBSCAN(1e-3, min_samples=30), SAMPLES),
        (gpucluster.HDBSCAN(20, store_centers="both"), SAMPLES),
        (gpucluster.OPTICS(max_eps=0.1, cluster_method="dbscan"), SAMPLES),
        (
            gpucluster.AgglomerativeClustering(metric="precomputed", linkage="average"),
            pdist(SAMPLES),
        ),
        (gpucluster.DivisiveClustering(3, method="bisecting", random_state=0), SAMPLES),
        (gpucluster.MiniBatchKMeans(3, compute_labels=False, random_state=0), SAMPLES),
        (
            gpucluster.GaussianMixture(2, max_iter=0, covariance_type="tied", random_state=0),
            SAMPLES,
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_round_trip_of_unusual_state(model, X, reload):
    model = clone(model).fit(X)
    assert_same_results(collect_results(reload(model), X), collect_results(model, X))


def test_round_trip_of_several_outputs(reload):
    y = np.column_stack([np.arange(24) % 3, np.arange(24) % 2])
    model = KNeighborsClassifier(1).fit(SAMPLES, y)
    assert_array_equal(reload(model).predict(SAMPLES), y)


def test_round_trip_of_a_mixture_built_by_hand(reload):
    model = gpucluster.GaussianMixture(2, covariance_type="spherical")
    model.weights_ = [0.5, 0.5]
    model.means_ = [[0, 0], [20, 8]]
    model.covariances_ = [1.0, 4.0]
    assert_allclose(reload(model).score_samples(SAMPLES), model.score_samples(SAMPLES))


@pytest.mark.parametrize(
    "transformer",
    [
        MinMaxScaler((-1, 2)),
        MaxAbsScaler(),
        RobustScaler(),
        Normalizer(),
        PCA(1, whiten=True),
        TruncatedSVD(1),
    ],
    ids=str,
)
def test_round_trip_of_a_pipeline(transformer, reload):
    X = make_input("scaled")
    model = (
        make_pipeline(transformer, KMeans(3, random_state=0)).set_output(transform="pandas").fit(X)
    )
    loaded = reload(model)
    pd.testing.assert_frame_equal(loaded.transform(X), model.transform(X))
    assert_array_equal(loaded.fit(X).predict(X), model.predict(X))


def test_metadata_requests_are_restored(reload):
    weights = np.arange(24.0)
    with sklearn.config_context(enable_metadata_routing=True):
        model = KMeans(3, random_state=0).set_fit_request(sample_weight="importance").fit(SAMPLES)
    loaded = reload(model)
    with sklearn.config_context(enable_metadata_routing=True):
        actual = make_pipeline(loaded).fit(SAMPLES, importance=weights)[-1].cluster_centers_
    assert_array_equal(actual, model.fit(SAMPLES, sample_weight=weights).cluster_centers_)


def test_a_model_fitted_on_any_device_loads_on_the_host(backend, reload):
    model = KNeighborsClassifier(3).fit(backend.put(SAMPLES), np.arange(24) % 3)
    assert_array_equal(reload(model.set_params(device="cuda")).predict(SAMPLES), np.arange(24) % 3)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_partial_fit_continues_after_loading(version):
    actual = load(DIRECTORY / str(version) / "minibatch.npz")
    n_steps, centers = actual.n_steps_, actual.cluster_centers_
    assert actual.partial_fit(SAMPLES + 1).n_steps_ == n_steps + 1
    assert np.all((centers < actual.cluster_centers_) & (actual.cluster_centers_ < centers + 0.5))


def test_partial_fit_after_loading_equals_that_without(reload):
    model = gpucluster.MiniBatchKMeans(3, random_state=0).partial_fit(SAMPLES)
    actual = reload(model).partial_fit(SAMPLES + 1)
    assert_array_equal(actual.cluster_centers_, model.partial_fit(SAMPLES + 1).cluster_centers_)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    (tmp_path / "model").write_text("old")
    with pytest.raises(NotFittedError):
        save(KMeans(), tmp_path / "model")
    with pytest.raises(TypeError, match=r"model\.weights, a function"):
        save(
            KNeighborsClassifier(weights=lambda d: d + 1).fit(SAMPLES, CLASSES), tmp_path / "model"
        )
    model = gpucluster.AgglomerativeClustering().fit(SAMPLES)
    model.linkage_ = model.linkage_[:-1]
    with pytest.raises(ValueError, match="inconsistent"):
        save(model, tmp_path / "model")
    assert (tmp_path / "model").read_text() == "old"


def test_a_new_process_loads_every_model_without_importing_its_class():
    paths = [path for path in DIRECTORY.rglob("*.npz") if "answers" not in path.name]
    code = "import sys, gpucluster; print(len([gpucluster.load(path) for path in sys.argv[1:]]))"
    assert int(run_python(code, *paths)) == len(paths) > 30
