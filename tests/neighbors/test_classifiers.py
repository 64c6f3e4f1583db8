import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_score

from gpucluster import (
    KNeighborsClassifier,
    MeanDistanceClassifier,
    NearestCentroid,
    PrototypeClassifier,
)
from tests.support.data import (
    METRICS,
    compute_distances,
    fit_metric_params,
    make_metric_samples,
    make_samples,
)

DIGITS, LABELS = load_digits(return_X_y=True)
TRAIN = slice(0, 1200)
TEST = slice(1200, None)
CLASSIFIERS = [KNeighborsClassifier, NearestCentroid, MeanDistanceClassifier, PrototypeClassifier]


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_kneighbors_matches_scikit_learn_on_digits(fast_backend, weights, metric):
    actual = KNeighborsClassifier(weights=weights, metric=metric)
    actual.fit(fast_backend.put(DIGITS[TRAIN]), fast_backend.put(LABELS[TRAIN]))
    expected = sklearn.neighbors.KNeighborsClassifier(weights=weights, metric=metric)
    distances = expected.fit(DIGITS[TRAIN], LABELS[TRAIN]).kneighbors(DIGITS[TEST], 6)[0]
    queries = DIGITS[TEST][distances[:, 5] > distances[:, 4] + 1e-9]
    assert len(queries) > 400
    assert_array_equal(fast_backend.call(actual.predict, queries), expected.predict(queries))
    assert_allclose(
        fast_backend.call(actual.predict_proba, queries), expected.predict_proba(queries)
    )


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "manhattan"},
        {"shrink_threshold": 2.0},
        {"priors": [n / 55 for n in range(1, 11)]},
    ],
)
def test_nearest_centroid_matches_scikit_learn_on_digits(fast_backend, options):
    actual = NearestCentroid(**options).fit(fast_backend.put(DIGITS[TRAIN]), LABELS[TRAIN])
    expected = sklearn.neighbors.NearestCentroid(**options).fit(DIGITS[TRAIN], LABELS[TRAIN])
    for name in ("centroids_", "deviations_", "within_class_std_dev_"):
        assert_allclose(
            fast_backend.get(getattr(actual, name)), getattr(expected, name), atol=1e-10
        )
    assert_array_equal(
        fast_backend.call(actual.predict, DIGITS[TEST]), expected.predict(DIGITS[TEST])
    )
    if "metric" not in options:
        assert_allclose(
            fast_backend.call(actual.predict_proba, DIGITS[TEST]),
            expected.predict_proba(DIGITS[TEST]),
            1e-7,
        )


@pytest.mark.parametrize("classifier_class", CLASSIFIERS)
def test_separated_blobs_are_classified_correctly(backend, classifier_class):
    X = make_samples("separated", 90, 10, "float32", n_centers=3)
    y = (compute_distances(X, X) < 100).argmax(axis=1)
    model = classifier_class().fit(backend.put(X[:60]), backend.put(y[:60]))
    assert_array_equal(backend.call(model.predict, X[60:]), y[60:])
    assert model.score(backend.put(X[60:]), backend.put(y[60:])) == 1


@pytest.mark.parametrize("classifier_class", CLASSIFIERS)
@pytest.mark.parametrize("metric", METRICS)
def test_one_sample_per_class_reduces_to_nearest_neighbor(classifier_class, metric):
    X = make_metric_samples(metric, 12)
    Y = make_metric_samples(metric, 50, seed=1)
    classes = np.array([f"class {index:02}" for index in range(12)])
    options = {"n_neighbors": 1} if classifier_class is KNeighborsClassifier else {}
    model = classifier_class(metric=metric, metric_params=METRICS[metric], **options)
    model.fit(X, pd.Series(classes))
    distances = compute_distances(Y, X, metric, **fit_metric_params(metric, X))
    assert_array_equal(model.predict(Y), classes[distances.argmin(axis=1)])


@pytest.mark.parametrize("classifier_class", CLASSIFIERS)
def test_ties_select_first_class(backend, classifier_class):
    options = {"n_neighbors": 2} if classifier_class is KNeighborsClassifier else {}
    model = classifier_class(**options).fit(backend.put([[-1.0], [1.0]]), ["zebra", "ant"])
    assert model.predict(backend.put([[0.0]])).tolist() == ["ant"]


def test_zero_distance_neighbor_receives_all_weight(backend):
    X = np.array([[0, 0], [1e-3, 0], [0, 1e-3], [1e-3, 1e-3]], np.float32)
    model = KNeighborsClassifier(4, weights="distance").fit(backend.put(X), [1, 0, 0, 0])
    assert backend.call(model.predict_proba, X[:1]).tolist() == [[0, 1]]


def test_multioutput_and_leave_one_out_match_scikit_learn():
    X = make_samples("blobs", 80, 3)
    y = np.random.default_rng(0).integers(3, size=(80, 2))
    actual, expected = (
        classifier_class().fit(X, y)
        for classifier_class in (KNeighborsClassifier, sklearn.neighbors.KNeighborsClassifier)
    )
    assert_array_equal(actual.predict(None), expected.predict(None))
    assert_allclose(actual.predict_proba(X + 0.1), expected.predict_proba(X + 0.1))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev"])
def test_mean_distances_match_reference(fast_backend, metric):
    X = make_samples("blobs", 2500, 9, "float32")
    Y = make_samples("blobs", 300, 9, "float32", seed=1)
    y = np.random.default_rng(0).integers(7, size=len(X))
    model = MeanDistanceClassifier(metric).fit(fast_backend.put(X), y)
    distances = compute_distances(Y, X, metric)
    means = np.column_stack([distances[:, y == label].mean(axis=1) for label in range(7)])
    assert_allclose(fast_backend.call(model.mean_distances, Y), means, 1e-5)
    assert_array_equal(fast_backend.call(model.predict, Y), means.argmin(axis=1))


def test_prototypes_separate_bimodal_classes():
    corners = np.array([[0, 0], [9, 9], [0, 9], [9, 0]])
    X = np.repeat(corners, 30, axis=0) + np.random.default_rng(0).normal(size=(120, 2))
    y = np.repeat(["even", "odd"], 60)
    model = PrototypeClassifier(2, random_state=0).fit(X, y)
    assert model.score(X, y) == 1 > 0.8 > NearestCentroid().fit(X, y).score(X, y)
    assert_allclose(
        sorted(model.prototypes_.tolist()), sorted(X.reshape(4, 30, 2).mean(axis=1).tolist())
    )


def test_geo_centroid_averages_across_antimeridian():
    X = [[10, 179], [10, -179], [10, 1], [10, -1]]
    model = NearestCentroid("geo").fit(X, ["pacific", "pacific", "atlantic", "atlantic"])
    assert_allclose(np.abs(model.centroids_), [[10, 0], [10, 180]], atol=0.01)


def test_nearest_centroid_accepts_strings():
    model = NearestCentroid("hamming_count").fit(["1111", "1110", "0111", "0000"], [1, 1, 1, 0])
    assert model.predict(["1011", "0100"]).tolist() == [1, 0]


@pytest.mark.parametrize("classifier_class", CLASSIFIERS)
@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1], "3 samples, but y has 2"),
        ([0, np.nan, 1], "row 1"),
        (["a", "b", None], "no label in row 2"),
    ],
)
def test_invalid_labels_raise(classifier_class, y, message):
    with pytest.raises(ValueError, match=message):
        classifier_class().fit(np.eye(3), y)


@pytest.mark.parametrize("dtype", ["bool", "int32", "uint8", "float32"])
def test_hamming_centroids_are_modes_with_device_labels(backend, dtype):
    generator = np.random.default_rng(0)
    X = generator.integers(4, size=(60, 5)) * 1.0
    y = generator.integers(2, size=60).astype(dtype)
    model = NearestCentroid("hamming").fit(backend.put(X), backend.put(y))
    assert_array_equal(model.classes_, np.unique(y), strict=True)
    modes = np.array([scipy.stats.mode(X[y == label]).mode for label in np.unique(y)])
    assert_array_equal(backend.get(model.centroids_), modes)
    is_correct = (X[:, None] != modes).sum(axis=2).argmin(axis=1) == y
    weights = generator.random(60)
    score = model.score(*map(backend.put, (X, y, weights)))
    assert score == pytest.approx(np.average(is_correct, weights=weights))


@pytest.mark.parametrize(
    ("label", "message"), [(np.nan, "NaN"), (np.inf, "NaN"), (0.5, "continuous")]
)
def test_invalid_device_labels_raise(backend, label, message):
    with pytest.raises(ValueError, match=message):
        NearestCentroid().fit(backend.put(np.eye(3)), backend.put([0, 1, label]))


def test_mahalanobis_centroids_use_within_class_covariance(backend):
    X, y = load_iris(return_X_y=True)
    model = NearestCentroid("mahalanobis").fit(backend.put(X), backend.put(y))
    expected = LinearDiscriminantAnalysis().fit(X, y).predict(X)
    assert_array_equal(backend.call(model.predict, X), expected)
    assert cross_val_score(NearestCentroid("mahalanobis"), X, y).mean() == pytest.approx(0.98)
