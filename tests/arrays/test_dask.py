"""Dask arrays on a local cluster of worker processes."""

import os
import signal

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.callback import FitCallback

import gpucluster as gc
from gpucluster._arrays.dask_dataset import DaskDataset
from gpucluster._arrays.devices import HOST
from gpucluster._arrays.settings import settings
from gpucluster._distance.minkowski import EUCLIDEAN
from tests.support.data import make_samples
from tests.support.processes import run_python

X = make_samples("blobs", 20_000, 3, "float32")
CHUNKS = (0, 7000, 1, 0, 9999, 3000)
CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "silence_logs": 50,
    "threads_per_worker": 1,
}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster,
        Client(cluster) as client,
    ):
        yield client


def make_dask_array(rows, chunks=CHUNKS):
    return da.from_array(rows, chunks=(chunks, *rows.shape[1:])).map_blocks(np.copy).persist()


@pytest.mark.parametrize(
    "model",
    [
        gc.KMeans(9),
        gc.KMeans(9, init=X[:9] * 30),
        gc.KMeans(5, metric="cosine", init="random", n_init=2),
        gc.MiniBatchKMeans(9),
    ],
    ids=["k-means++", "empty clusters", "cosine", "mini-batch"],
)
def test_kmeans_matches_in_memory_fit(client, model):
    rows = make_dask_array(X)
    weights = np.arange(len(X)) % 4
    model = clone(model).set_params(random_state=0, max_iter=12)
    expected = clone(model).fit(X, sample_weight=weights)
    model.fit(rows, sample_weight=da.from_array(weights, chunks=6000))
    assert isinstance(model.labels_, da.Array) and isinstance(model.predict(rows), da.Array)
    assert_array_equal(model.labels_.compute(), expected.labels_)
    assert_array_equal(model.predict(rows).compute(), expected.labels_)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert (model.inertia_, model.score(rows)) == (expected.inertia_, expected.score(X))
    assert_allclose(model.transform(rows).compute(), expected.transform(X), 1e-4)


@pytest.mark.parametrize("init", ["kmeans", "random"])
def test_gaussian_mixture_matches_in_memory_fit(client, init):
    model = gc.GaussianMixture(4, init_params=init, random_state=0, tol=0.01)
    expected = clone(model).fit(X)
    rows = make_dask_array(X)
    assert_allclose(model.fit(rows).covariances_, expected.covariances_, 1e-8)
    assert_allclose(model.predict_proba(rows).compute(), expected.predict_proba(X), atol=1e-8)
    assert model.bic(rows) == pytest.approx(expected.bic(X))


def test_unknown_chunk_sizes_and_column_chunks_match_in_memory_fit(client):
    rows = da.from_array(X, chunks=(6000, 2))
    model = gc.KMeans(4, random_state=0)
    expected = clone(model).fit_predict(X[X[:, 0] > 0])
    assert_array_equal(model.fit_predict(rows[rows[:, 0] > 0]).compute(), expected)


def test_fit_does_not_transfer_chunks_between_workers(client):
    chunks = ((300_000, 50_000, 50_000), 16)
    rows = da.random.default_rng(0).random((400_000, 16), chunks=chunks).persist()

    def count_received_bytes():
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
        return sum(entry["total"] for log in logs.values() for entry in log)

    initial_bytes = count_received_bytes()
    gc.KMeans(8, max_iter=10, random_state=0).fit(rows)
    assert count_received_bytes() - initial_bytes < rows.nbytes / 100


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("blobs", {"eps": 0.12}),
        ("lattice", {"eps": 1, "min_samples": 6}),
        ("duplicates", {"eps": 0.2, "min_samples": 20, "metric": "chebyshev"}),
        ("blobs", {"eps": 15_000, "metric": "geo"}),
        ("blobs", {"eps": 1e-9}),
        ("blobs", {"eps": 100}),
    ],
    ids=str,
)
def test_dbscan_matches_in_memory_fit(client, kind, options):
    rows = make_samples(kind, len(X), 2)
    weights = np.arange(len(X)) % 3
    expected = gc.DBSCAN(**options).fit(rows, sample_weight=weights)
    model = gc.DBSCAN(**options).fit(make_dask_array(rows), sample_weight=weights)
    assert_array_equal(model.labels_.compute(), expected.labels_)
    assert_array_equal(model.core_sample_indices_.compute(), expected.core_sample_indices_)


def test_classifier_predicts_lazily(client):
    model = gc.KNeighborsClassifier().fit(X[:300], np.array(["a", "bb"])[np.arange(300) % 2])
    assert_array_equal(model.predict(make_dask_array(X)).compute(), model.predict(X))


def test_nan_error_reports_global_row_index(client):
    rows = X.copy()
    rows[17_500, 1] = np.nan
    for model in (gc.KMeans(), gc.DBSCAN()):
        with pytest.raises(ValueError, match="NaN, first in row 17500"):
            model.fit(make_dask_array(rows))


@pytest.mark.parametrize(
    "function",
    [
        gc.HDBSCAN().fit,
        gc.OPTICS().fit,
        gc.ISODATA().fit,
        gc.MiniBatchKMeans().partial_fit,
        gc.NearestNeighbors().fit,
        gc.linkage,
        gc.pairwise_distances,
        gc.choose_k,
    ],
)
def test_methods_without_dask_support_raise(function):
    with pytest.raises(TypeError, match="does not support a Dask"):
        function(da.ones((10**12, 2), chunks=(10**11, 2)))


def test_config_applies_to_tasks(client):
    def read_settings(batch):
        return settings.memory, settings.threads

    rows = make_dask_array(X, 10_000)
    with gc.config(memory="1MB", threads=3):
        data = DaskDataset(rows, None, lambda chunk: HOST, EUCLIDEAN)
        assert data.map(read_settings) == [(10**6, 3)] * 2
    assert data.map(read_settings) == [(None, None)] * 2


def test_config_applies_to_lazy_queries(client):
    model = gc.KMeans(30, init=X[:30], max_iter=1).fit(X)
    with gc.config(memory="1MB"):
        distances = model.transform(make_dask_array(X, 10_000))
    with pytest.raises(MemoryError, match="budget on cpu is 1 MB"):
        distances.compute()


def test_fit_recovers_from_killed_worker(client):
    model = gc.KMeans(30, init=X[:30], max_iter=8, tol=0)
    expected = clone(model).fit(X)
    iterations = []

    class KillWorker(FitCallback):
        def on_fit_task_end(self, estimator, context):
            iterations.extend([None] * (context.task_name == "iteration"))
            if len(iterations) == 3:
                worker = next(iter(client.who_has(client.futures_of(rows)[1]).values()))[0]
                os.kill(client.run(os.getpid, workers=[worker])[worker], signal.SIGKILL)

    model.set_callbacks(KillWorker())
    rows = make_dask_array(X, 4000)
    assert_array_equal(model.fit(rows).labels_.compute(), expected.labels_)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert len(iterations) == model.n_iter_ == 8


def test_labels_match_in_memory_fit_with_query_planning():
    code = """
        import dask.array as da, numpy as np, gpucluster as gc
        from distributed import Client
        from sklearn.base import clone
        X, weights = np.random.default_rng(0).random((900, 2)), np.arange(900) % 3
        with Client(n_workers=1, host="127.0.0.1", dashboard_address=None):
            rows = da.from_array(X, chunks=(400, 1)) + 0
            kmeans = gc.KMeans(3, random_state=0)
            for model in (gc.DBSCAN(0.04), kmeans):
                expected = clone(model).fit(X, sample_weight=weights).labels_
                model.fit(rows, sample_weight=da.from_array(weights, chunks=500))
                print((model.labels_.compute() == expected).all())
            print((kmeans.predict(rows).compute() == expected).all())
    """
    assert run_python(code, DASK_ARRAY__QUERY_PLANNING="True").split() == ["True"] * 3


def test_fit_supports_array_larger_than_worker_memory(tmp_path):
    rows = da.arange(2**21, chunks=2**16, dtype="float64")[:, None] % 2 + da.zeros(64)
    assert rows.nbytes == 2**30
    with Client(
        n_workers=1, memory_limit="900MB", local_directory=str(tmp_path), **CLUSTER_OPTIONS
    ):
        model = gc.KMeans(2, init=np.eye(2, 64) * [[0], [1]], max_iter=1, tol=0).fit(rows)
    assert_array_equal(model.cluster_centers_, [[0] * 64, [1] * 64])
