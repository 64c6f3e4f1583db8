"""Run scikit-learn's tests, from its wheel, against gpucluster's estimators.

    python -m tests.scikit_learn_suite [pytest options]

Not part of `make test`: many of those tests access private attributes, match error messages, or
cover the differences listed in docs/migrating.md. Review the failures manually.
"""

import importlib
import sys

import pytest

import gpucluster

REPLACED_NAMES = {
    "sklearn.cluster": [
        "KMeans",
        "MiniBatchKMeans",
        "DBSCAN",
        "HDBSCAN",
        "OPTICS",
        "AgglomerativeClustering",
    ],
    "sklearn.mixture": ["GaussianMixture"],
    "sklearn.neighbors": ["NearestNeighbors", "KNeighborsClassifier", "NearestCentroid"],
    "sklearn.metrics.cluster": [
        "silhouette_score",
        "silhouette_samples",
        "calinski_harabasz_score",
        "davies_bouldin_score",
    ],
}
TEST_MODULES = [
    "sklearn.cluster.tests.test_k_means",
    "sklearn.cluster.tests.test_dbscan",
    "sklearn.cluster.tests.test_hdbscan",
    "sklearn.cluster.tests.test_optics",
    "sklearn.cluster.tests.test_hierarchical",
    "sklearn.mixture.tests.test_gaussian_mixture",
    "sklearn.neighbors.tests.test_neighbors",
    "sklearn.neighbors.tests.test_nearest_centroid",
    "sklearn.metrics.cluster.tests.test_unsupervised",
]

if __name__ == "__main__":
    for module, names in REPLACED_NAMES.items():
        for name in names:
            setattr(importlib.import_module(module), name, getattr(gpucluster, name))
    options = ["-c", "/dev/null", "-p", "no:cacheprovider", "--pyargs"]
    sys.exit(pytest.main([*options, *TEST_MODULES, *sys.argv[1:]]))
