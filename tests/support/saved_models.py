"""The models kept in tests/saved_models/VERSION. Run this module to add those that are missing."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpucluster as g
from gpucluster.storage import FORMAT_VERSION

DIRECTORY = Path(__file__).parents[1] / "saved_models"
# A formula, so that no change to a random generator can alter them.
SAMPLES = np.array([[i % 3 * 9 + i * 7 % 5, i % 3 * 4 + i * 3 % 7 / 4] for i in range(24)])
CLASSES = np.array(["ant", "bee", "蝉"], dtype=object)[np.arange(24) % 3]
MODELS = {
    "kmeans": g.KMeans(3, random_state=0),
    "kmeans-cosine": g.KMeans(3, metric="cosine", random_state=np.random.RandomState(0)),
    "minibatch": g.MiniBatchKMeans(3, random_state=0),
    "isodata": g.ISODATA(3, random_state=0),
    "leader": g.LeaderClustering(3, metric="minkowski", metric_params={"p": 3}),
    "maxmin": g.MaxMinClustering(metric="hamming"),
    "mixture": g.GaussianMixture(3, random_state=0),
    "dbscan": g.DBSCAN(300_000, min_samples=3, metric="geo"),
    "hdbscan": g.HDBSCAN(4, store_centers="both"),
    "optics": g.OPTICS(),
    "agglomerative": g.AgglomerativeClustering(3),
    "divisive": g.DivisiveClustering(3),
    "neighbors": g.NearestNeighbors(metric="mahalanobis"),
    "kneighbors": g.KNeighborsClassifier(3, weights="distance"),
    "kneighbors-sparse": g.KNeighborsClassifier(3, metric="cosine"),
    "centroid": g.NearestCentroid(),
    "mean-distance": g.MeanDistanceClassifier("seuclidean"),
    "prototype": g.PrototypeClassifier(2, random_state=0),
    "scaled": make_pipeline(StandardScaler(), g.KMeans(3, random_state=0)),
}


def make_input(name):
    if name.endswith("sparse"):
        return csr_matrix(SAMPLES)
    is_dataframe = name in ("scaled", "centroid")
    return pd.DataFrame(SAMPLES, columns=["x", "金额"]) if is_dataframe else SAMPLES


def collect_results(model, X):
    """Return the results of every query, and every public attribute, as arrays."""
    results = {}
    for method in ("predict", "predict_proba", "transform", "score_samples", "kneighbors"):
        if hasattr(model, method):
            results[method] = np.array(getattr(model, method)(X))
    for method, argument in (("cut", 2), ("dbscan_clustering", 3)):
        if hasattr(model, method):
            results[method] = getattr(model, method)(argument)
    results |= {name: np.array(value) for name, value in vars(model).items() if name.endswith("_")}
    return {name: a.astype(str) if a.dtype == object else a for name, a in results.items()}


def assert_same_results(actual, expected):
    for name, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], value, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], value, err_msg=name)


if __name__ == "__main__":
    for name, model in MODELS.items():
        if not (path := DIRECTORY / str(FORMAT_VERSION) / f"{name}.npz").exists():
            path.parent.mkdir(exist_ok=True)
            g.save(model.fit(make_input(name), CLASSES), path)
            results = collect_results(model, make_input(name))
            np.savez_compressed(path.with_suffix(".answers.npz"), **results)
