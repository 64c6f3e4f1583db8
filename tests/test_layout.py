"""The public names, and the rules of docs/architecture.md that import-linter cannot check."""

import ast
import importlib
import re

import pytest

import gpucluster
from tests.support.processes import ROOT

PACKAGE = ROOT / "gpucluster"
PUBLIC_PACKAGES = {
    "cluster": "DBSCAN HDBSCAN ISODATA OPTICS AgglomerativeClustering DivisiveClustering KMeans "
    "LeaderClustering MaxMinClustering MiniBatchKMeans choose_k linkage",
    "metrics": "calinski_harabasz_score davies_bouldin_score pairwise_distances "
    "silhouette_samples silhouette_score",
    "metrics.pairwise": "pairwise_distances",
    "mixture": "GaussianMixture",
    "neighbors": "KNeighborsClassifier MeanDistanceClassifier NearestCentroid NearestNeighbors "
    "PrototypeClassifier",
    "segmentation": "slic",
    "storage": "load save",
}


@pytest.mark.parametrize("package", PUBLIC_PACKAGES)
def test_scikit_learns_import_paths_work(package):
    module = importlib.import_module(f"gpucluster.{package}")
    for name in PUBLIC_PACKAGES[package].split():
        assert getattr(module, name) is getattr(gpucluster, name)


def test_every_other_module_is_private():
    paths = (path.relative_to(PACKAGE).with_suffix("") for path in PACKAGE.rglob("*.py"))
    public = {".".join(path.parts) for path in paths if not any(p[0] == "_" for p in path.parts)}
    assert public == {"plot", "metrics.pairwise"}


@pytest.mark.parametrize("package", ["cluster", "mixture", "neighbors", "segmentation"])
def test_no_method_tests_the_device_or_the_backend(package):
    pattern = r"is_cuda|\bHOST\b(?!\.)|\bxp is\b|\.NAME|device\.name|\.kernels\b|uses_numba"
    for path in (PACKAGE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            condition = node if isinstance(node, ast.Compare) else getattr(node, "test", None)
            assert condition is None or not re.search(pattern, ast.unparse(condition)), path
