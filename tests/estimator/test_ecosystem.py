"""Interoperability with scikit-learn's tools, pickle, threads and processes."""

import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.cluster.hierarchy
import scipy.sparse
import sklearn.metrics
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import gpucluster
from gpucluster import KMeans
from tests.support.data import make_samples
from tests.support.memory import trace_memory
from tests.support.processes import run_python

RANDOM_INIT_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": "repeated rows change the random init"
    for kind in ("dense", "sparse")
}
ESTIMATORS = [
    (KMeans(), RANDOM_INIT_FAILURES),
    (KMeans(metric="cosine"), RANDOM_INIT_FAILURES),
    (gpucluster.NearestNeighbors(), {}),
    (gpucluster.NearestNeighbors(metric="precomputed"), {}),
    (gpucluster.KNeighborsClassifier(), {}),
    (gpucluster.KNeighborsClassifier(weights="distance"), {}),
    (gpucluster.NearestCentroid(), {}),
    (gpucluster.MeanDistanceClassifier(), {}),
    (gpucluster.PrototypeClassifier(), {}),
    (gpucluster.MiniBatchKMeans(), RANDOM_INIT_FAILURES),
    (gpucluster.ISODATA(3), {}),
    (gpucluster.LeaderClustering(), {}),
    (gpucluster.MaxMinClustering(), {}),
    (gpucluster.GaussianMixture(), {}),
    (gpucluster.DBSCAN(), {}),
    (gpucluster.HDBSCAN(), {}),
    (gpucluster.OPTICS(), {}),
    (gpucluster.AgglomerativeClustering(), {}),
    (gpucluster.AgglomerativeClustering(linkage="single"), {}),
    (gpucluster.AgglomerativeClustering(linkage="average"), {}),
    (gpucluster.DivisiveClustering(), {}),
    (gpucluster.DivisiveClustering(method="bisecting"), {}),
]


@pytest.mark.parametrize(("estimator", "expected_failures"), ESTIMATORS, ids=lambda e: repr(e)[:40])
def test_estimator_passes_scikit_learn_checks(estimator, expected_failures):
    with warnings.catch_warnings(action="ignore"):
        results = check_estimator(estimator, expected_failed_checks=expected_failures, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(expected_failures)


def test_estimator_works_in_pipeline_and_grid_search():
    X = make_samples("separated", 300, 3)
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0))
    pipeline.set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 6, 3]}, cv=2, n_jobs=2).fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 6}
    assert list(search.transform(X).columns) == [f"kmeans{label}" for label in range(6)]


def test_unpickled_model_predicts_without_cupy(fast_backend, tmp_path):
    X = make_samples("blobs", 200, 3)
    model = KMeans(4, random_state=0).fit(fast_backend.put(X))
    (tmp_path / "model").write_bytes(pickle.dumps((model, X)))
    code = """
        import pickle, sys
        sys.modules["cupy"] = None
        model, X = pickle.load(open(sys.argv[1], "rb"))
        print(model.predict(X).tolist())
    """
    assert run_python(code, tmp_path / "model") == str(fast_backend.get(model.labels_).tolist())


def fit_large_kmeans(seed):
    return KMeans(40, random_state=seed, max_iter=5).fit(make_samples("blobs", 40_000, 9)).labels_


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fits_in_threads_and_forked_processes_match_serial_fits():
    with gpucluster.config(kernels="tuned", threads=2):
        expected = [fit_large_kmeans(seed) for seed in range(3)]
        with ThreadPoolExecutor(3) as threads:
            assert_array_equal(list(threads.map(fit_large_kmeans, range(3))), expected)
        with multiprocessing.get_context("fork").Pool(2) as processes:
            assert_array_equal(processes.map_async(fit_large_kmeans, range(3)).get(120), expected)


def test_small_fit_imports_no_compiler():
    code = """
        import sys, gpucluster, sklearn.datasets
        X = sklearn.datasets.load_digits().data
        gpucluster.KMeans(10).fit(X).transform(X)
        print(sorted({"numba", "triton", "cupy", "torch", "matplotlib"} & set(sys.modules)))
    """
    assert run_python(code) == "[]"


def test_pairwise_distances_does_not_import_scikit_learn():
    code = """
        import sys, gpucluster
        print(gpucluster.pairwise_distances([[0, 0]], [[3, 4]]), "sklearn" in sys.modules)
        print(gpucluster.metrics.METRIC_NAMES[0], "metrics" in gpucluster.__all__)
    """
    assert run_python(code) == "[[5.]] False\nangular False"


def test_kmeans_peak_memory_is_below_input_size():
    X = make_samples("blobs", 400_000, 32, "float32")
    with gpucluster.config(kernels="tuned", threads=2):
        KMeans(8, max_iter=2).fit(X[:20_000])
        with trace_memory() as get_peak_bytes:
            model = KMeans(256, max_iter=3, random_state=0).fit(X)
            assert get_peak_bytes() < X.nbytes
    assert len(np.unique(model.labels_)) == 256


def test_arguments_of_reference_libraries_are_accepted():
    X = make_samples("blobs", 40, 2)
    image = make_samples("uniform", 30, 30)
    assert_array_equal(gpucluster.slic(image, 36.0), gpucluster.slic(image, 36))
    assert_array_equal(gpucluster.linkage(y=X), scipy.cluster.hierarchy.linkage(y=X))
    expected = sklearn.metrics.silhouette_score(X, X[:, 0] > 0, n_jobs=-1)
    assert gpucluster.silhouette_score(X, X[:, 0] > 0, n_jobs=-1) == pytest.approx(expected)
    model = gpucluster.NearestNeighbors().fit(X)
    assert type(model.kneighbors_graph()) is scipy.sparse.csr_matrix
    with sklearn.config_context(sparse_interface="sparray"):
        assert type(model.kneighbors_graph()) is scipy.sparse.csr_array
        assert type(model.radius_neighbors_graph(X)) is scipy.sparse.csr_array


def test_linkage_warns_if_samples_resemble_distance_matrix():
    matrix = gpucluster.pairwise_distances(make_samples("blobs", 9, 2))
    with pytest.warns(scipy.cluster.hierarchy.ClusterWarning, match="metric='precomputed'"):
        gpucluster.linkage(matrix)
