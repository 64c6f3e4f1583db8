import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

import gpucluster as gc
from bench.datasets import make_text
from gpucluster import (
    KMeans,
    KNeighborsClassifier,
    MiniBatchKMeans,
    NearestCentroid,
    NearestNeighbors,
    pairwise_distances,
)
from tests.support.memory import trace_memory

X = scipy.sparse.diags_array(np.linspace(1, 3, 400)) @ make_text(400, 300, n_topics=4, n_words=20)
X = scipy.sparse.vstack([X, X[:3], scipy.sparse.csr_array((1, 300))], "csr")
X_DENSE = X.toarray()
LABELS = np.arange(404) % 3


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["euclidean", "cosine"])
def metric(request):
    return request.param


@pytest.mark.parametrize("estimator_class", [KMeans, MiniBatchKMeans])
def test_kmeans_matches_dense(estimator_class, metric, device):
    init = np.array([X_DENSE[offset::5].mean(axis=0) for offset in range(5)])
    model = estimator_class(5, init=init, metric=metric, random_state=0, device=device)
    actual, expected = (clone(model).fit(A, sample_weight=LABELS) for A in (X, X_DENSE))
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-13)
    score = actual.score(X, sample_weight=LABELS)
    assert actual.inertia_ == pytest.approx(expected.inertia_, 1e-12) == -score
    assert_allclose(actual.transform(X), expected.transform(X_DENSE), 1e-11)


@pytest.mark.parametrize("sparse_format", ["csc", "coo", "lil", "float32", "unsorted", "streamed"])
def test_labels_are_independent_of_sparse_format(sparse_format, metric):
    rounded = X.astype(np.float32).astype(np.float64)
    data = (
        rounded.asformat(sparse_format)
        if len(sparse_format) == 3
        else rounded.astype(np.float32 if sparse_format == "float32" else float)
    )
    if sparse_format == "unsorted":
        data = scipy.sparse.csr_matrix(
            (np.repeat(rounded.data / 2, 2), np.repeat(rounded.indices, 2), 2 * rounded.indptr),
            X.shape,
        )
    model = KMeans(4, metric=metric, random_state=0)
    expected = model.fit_predict(rounded)
    with gc.config(memory="10kB" if sparse_format == "streamed" else "auto"):
        assert_array_equal(model.fit_predict(data), expected)
    assert data.nnz == X.nnz * (1 + (sparse_format == "unsorted"))


@pytest.mark.parametrize(
    ("X_train", "queries"),
    [(X, X), (X, X_DENSE), (X_DENSE, X)],
    ids=["sparse", "dense queries", "dense training"],
)
def test_neighbors_and_classifiers_match_dense(X_train, queries, metric, device):
    distances = pairwise_distances(X_DENSE, X_DENSE.copy(), metric)
    assert_allclose(
        pairwise_distances(queries, X_train.copy(), metric, device=device), distances, 1e-11, 1e-30
    )
    search = NearestNeighbors(metric=metric, device=device).fit(X_train)
    assert_allclose(search.kneighbors(queries)[0], np.sort(distances, axis=1)[:, :5], 1e-11, 1e-30)
    assert search.radius_neighbors_graph(queries, 0.7).nnz == np.count_nonzero(distances <= 0.7)
    for estimator_class in (KNeighborsClassifier, NearestCentroid):
        actual = estimator_class(metric=metric, device=device).fit(X_train, LABELS)
        expected = estimator_class(metric=metric).fit(X_DENSE, LABELS)
        assert_array_equal(actual.predict(queries), expected.predict(X_DENSE))
        if hasattr(actual, "predict_proba"):
            assert_allclose(actual.predict_proba(queries), expected.predict_proba(X_DENSE), 1e-8)


@pytest.mark.parametrize("model", [gc.DBSCAN(1.15), gc.HDBSCAN(8), gc.OPTICS()], ids=str)
def test_density_methods_match_dense(model, metric):
    rows = make_text(400, 300, n_topics=4, n_words=60)
    labels = model.set_params(metric=metric).fit_predict(rows)
    assert labels.max() >= 0
    assert adjusted_rand_score(labels, model.fit_predict(rows.toarray())) > 0.98


def test_scores_match_dense(metric):
    expected = gc.silhouette_score(X_DENSE, LABELS, metric=metric)
    assert gc.silhouette_score(X, LABELS, metric=metric) == pytest.approx(expected)
    for score in (gc.calinski_harabasz_score, gc.davies_bouldin_score):
        assert score(X, LABELS) == pytest.approx(score(X_DENSE, LABELS))
    assert gc.choose_k(X, [2, 4, 9], metric="cosine", sample_size=200, random_state=0).best_k == 4


def test_sparse_input_is_not_densified():
    rows = make_text(6000, 50_000, n_topics=4, n_words=20)
    with trace_memory() as get_peak_bytes:
        for model in (
            KMeans(4, max_iter=3),
            MiniBatchKMeans(4, max_iter=1),
            KNeighborsClassifier(),
            NearestCentroid(),
        ):
            model.set_params(metric="cosine").fit(rows, np.arange(6000) % 3).predict(rows[:1000])
        assert get_peak_bytes() < 6000 * 50_000 * 8 / 20


def test_invalid_sparse_input_raises():
    with pytest.raises(ValueError, match="For sparse X, metric must be one of"):
        KNeighborsClassifier(metric="manhattan").fit(X, LABELS)
    with pytest.raises(ValueError, match="NaN, first in row 2, column 1"):
        KMeans(2).fit(scipy.sparse.csr_array([[1, 0], [0, 0], [3, np.nan]]))


def test_dbscan_eps_is_inclusive(device):
    rows = scipy.sparse.csr_array([[0.4], [0.5]])
    assert gc.DBSCAN(0.1, min_samples=2, device=device).fit_predict(rows).tolist() == [0, 0]


@pytest.mark.parametrize("offset", [0, 1e6])
def test_tie_breaking_matches_dense(device, offset):
    dense = np.random.default_rng(0).integers(3, size=(150, 11)) * 0.1
    dense[:, 0] += offset
    rows = scipy.sparse.csr_array(dense)
    actual, expected = (
        gc.NearestNeighbors(9, device=device).fit(A).kneighbors() for A in (rows, dense)
    )
    assert_array_equal(actual, expected)
    dbscan = gc.DBSCAN(np.sort(expected[0][:, 1])[40], min_samples=3, device=device)
    assert_array_equal(dbscan.fit_predict(rows), dbscan.fit_predict(dense))
    kmeans = gc.KMeans(20, init=dense[:20], device=device).fit(dense[:20])
    assert_array_equal(kmeans.predict(rows), kmeans.predict(dense))


@pytest.mark.parametrize(
    ("X_train", "queries"), [(X, X), (X, X_DENSE), (X_DENSE, X)], ids=["both", "fit", "predict"]
)
def test_dbscan_predict_matches_dense(X_train, queries, device):
    options = {"eps": 0.6, "min_samples": 3, "metric": "cosine", "device": device}
    expected = gc.DBSCAN(**options).fit(X_DENSE[:300]).predict(X_DENSE[300:])
    assert expected.max() >= 0
    assert_array_equal(gc.DBSCAN(**options).fit(X_train[:300]).predict(queries[300:]), expected)
