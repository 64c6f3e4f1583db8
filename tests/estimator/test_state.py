"""A fit installs its state at once, and queries read that state alone."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpucluster
from gpucluster._arrays.devices import get_device
from gpucluster._estimator.parameters import get_parameters
from tests.support.saved_models import (
    CLASSES,
    MODELS,
    SAMPLES,
    assert_same_results,
    collect_results,
    make_input,
)

NAMES = [name for name in MODELS if name != "scaled"]
QUERY_NAMES = [name for name in NAMES if hasattr(MODELS[name], "predict") or name == "neighbors"]
LINE = np.array([[0.0], [1], [10], [11]])


def fit_model(name):
    return clone(MODELS[name]).fit(make_input(name), CLASSES)


def query_model(model, X):
    return model.predict(X) if hasattr(model, "predict") else model.kneighbors(X)[1]


@pytest.mark.parametrize("parameters", [{"n_clusters": 1}, {"n_clusters": 9}, {"metric": "cosine"}])
def test_partial_fit_refuses_changed_parameters(parameters):
    model = gpucluster.MiniBatchKMeans(5, random_state=0).partial_fit(SAMPLES)
    with pytest.raises(ValueError, match="cannot continue a fit of n_clusters=5"):
        model.set_params(**parameters).partial_fit(SAMPLES)
    assert model.n_steps_ == 1


@pytest.mark.parametrize("parameters", [{"n_components": 3}, {"covariance_type": "diag"}])
def test_warm_start_refuses_changed_parameters(parameters):
    model = gpucluster.GaussianMixture(2, warm_start=True, random_state=0).fit(SAMPLES)
    with pytest.raises(ValueError, match="warm_start cannot continue"):
        model.set_params(**parameters).fit(SAMPLES)


@pytest.mark.parametrize("n_features", [2, 3])
@pytest.mark.parametrize("name", NAMES)
def test_a_failed_fit_keeps_the_earlier_model(name, n_features):
    model = fit_model(name)
    expected = collect_results(model, make_input(name))
    attributes = dict(vars(model))
    invalid = np.ones((30, n_features))
    invalid[-1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.fit(invalid, np.arange(30) % 2)
    assert all(value is attributes[key] for key, value in vars(model).items())
    assert_same_results(collect_results(model, make_input(name)), expected)


@pytest.mark.parametrize(
    "classifier",
    ["KNeighborsClassifier", "NearestCentroid", "MeanDistanceClassifier", "PrototypeClassifier"],
)
def test_a_failed_fit_keeps_the_classes_and_the_feature_count(classifier):
    model = getattr(gpucluster, classifier)(*[1] * (classifier[0] == "K")).fit(LINE, list("aabb"))
    with pytest.raises(ValueError, match="NaN"):
        model.fit(np.full((4, 3), np.nan), list("xxyy"))
    assert model.predict(LINE).tolist() == list("aabb")
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(np.zeros((2, 3)))


def test_a_failed_partial_fit_changes_nothing():
    actual, expected = (
        gpucluster.MiniBatchKMeans(9, random_state=0).partial_fit(SAMPLES) for _ in range(2)
    )
    with pytest.raises(ValueError, match="NaN"):
        actual.partial_fit(SAMPLES * np.nan)
    assert_array_equal(
        actual.partial_fit(SAMPLES).cluster_centers_, expected.partial_fit(SAMPLES).cluster_centers_
    )


@pytest.mark.parametrize("name", QUERY_NAMES)
def test_a_failed_first_fit_leaves_the_estimator_unfitted(name):
    model = clone(MODELS[name])
    with pytest.raises(ValueError, match="NaN"):
        model.fit(SAMPLES * np.nan, CLASSES)
    with pytest.raises(NotFittedError):
        query_model(model, SAMPLES)


def test_a_new_fit_removes_the_earlier_fits_attributes():
    model = gpucluster.HDBSCAN(4, store_centers="both").fit(make_input("scaled"))
    model.set_params(store_centers=None).fit(SAMPLES)
    assert not {"centroids_", "medoids_", "feature_names_in_"} & set(vars(model))


@pytest.mark.parametrize("name", NAMES)
def test_queries_read_no_parameter_but_device(name):
    model = fit_model(name)
    expected = collect_results(model, make_input(name))
    model.set_params(**dict.fromkeys(set(get_parameters(model)) - {"device"}, "changed"))
    with warnings.catch_warnings(action="ignore"):
        for copy in (model, pickle.loads(pickle.dumps(model))):
            assert_same_results(collect_results(copy, make_input(name)), expected)


def test_a_changed_n_neighbors_gives_a_warning():
    model = gpucluster.NearestNeighbors(2).fit(LINE).set_params(n_neighbors=3)
    with pytest.warns(UserWarning, match="the fitted n_neighbors=2 is used") as record:
        assert model.kneighbors(LINE)[1].shape == (4, 2)
    assert record[0].filename == __file__
    assert model.kneighbors(LINE, 3)[1].shape == (4, 3)


@pytest.mark.parametrize("name", QUERY_NAMES)
def test_queries_use_the_current_device_parameter(name, monkeypatch):
    monkeypatch.setattr("gpucluster._arrays.devices.get_cuda_error", lambda index: "none here")
    model = fit_model(name)
    with pytest.raises(RuntimeError, match="none here"):
        query_model(model.set_params(device="cuda"), make_input(name))
    with pytest.raises(ValueError, match="device must be"):
        query_model(model.set_params(device="gpu"), make_input(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUERY_NAMES)
def test_queries_move_between_devices(name, monkeypatch):
    from gpucluster._estimator import call

    def record_device(*arguments):
        devices.append(select_device(*arguments))
        return devices[-1]

    model = fit_model(name)
    expected = query_model(model, make_input(name))
    devices = []
    select_device = call.select_device
    monkeypatch.setattr(call, "select_device", record_device)
    for device in ("cuda:0", "cpu"):
        assert_array_equal(query_model(model.set_params(device=device), make_input(name)), expected)
        assert devices[-1].name == device
        assert not hasattr(model, "_search") or get_device(model._search.rows).name == device


def test_centers_of_another_shape_are_refused():
    model = gpucluster.KMeans(3, random_state=0).fit(SAMPLES)
    model.cluster_centers_ = np.zeros((3, 1))
    with pytest.raises(ValueError, match=r"cluster_centers_ must have shape \(n, 2\)"):
        model.predict(SAMPLES)


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_queries_refuse_samples_and_centers_whose_squares_underflow(method):
    model = gpucluster.KMeans(3, random_state=0).fit(SAMPLES)
    model.cluster_centers_ = model.cluster_centers_ * 1e-200
    with pytest.raises(ValueError, match="too small to square"):
        getattr(model, method)(SAMPLES * 1e-200)
