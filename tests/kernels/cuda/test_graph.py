"""The fused steps between the searches of DBSCAN and of Borůvka's algorithm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn import cluster

from gpucluster import DBSCAN, HDBSCAN, linkage
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._kernels.interface import OutgoingEdges
from tests.support.data import make_samples


def make_edges(device, neighbors, scores, k=1, is_canonical=False):
    n_rows = len(neighbors)
    order = device.arange(n_rows) if is_canonical else None
    return OutgoingEdges(
        scores=device.put(np.array(scores, float)),
        neighbors=device.put(np.array(neighbors)),
        cached_scores=device.put(np.zeros((n_rows, k))) if k > 1 else None,
        cached_neighbors=device.put(np.full((n_rows, k), -1)) if k > 1 else None,
        order=order,
        positions=order,
    )


def launch_kernels(device):
    """Launch each kernel of the tree's construction and of the graph steps, by each code path."""
    from gpucluster._kernels import cuda

    labels = device.arange(20)
    mask = labels < 9
    for dtype in ("float64", "float32"):
        tree, order = cuda.build_tree(device.put(make_samples("blobs", 20, 3, dtype)))
    cuda.compute_node_minima(order)
    cuda.compute_node_labels(labels)
    block_starts = cuda.find_dense_boxes(tree.boxes[2:3], 16, 20, SUM_OF_SQUARES, 1.0)
    cuda.link_nearby_rows(mask, None, None, None, 1.0)
    parents, _ = cuda.link_nearby_rows(mask, block_starts, tree.rows, SUM_OF_SQUARES, 1.0)
    cuda.relabel_by_first_index(*cuda.label_linked_rows(parents, mask))
    cuda.merge_labels(labels, 20, labels, labels // 2)
    cuda.select_queries(cuda.list_positions(mask, None), tree.rows, 1.0, labels, None, None)
    for k, is_canonical in ((1, True), (3, False)):
        edges = make_edges(device, np.arange(20) ^ 1, np.ones(20), k, is_canonical)
        min_scores = cuda.find_known_minima(labels, edges, 20, np.inf)
        cuda.list_pending_rows(labels, edges, min_scores, None)
        cuda.contract_min_edges(labels, edges, min_scores)
        limits = cuda.get_search_limits(labels, labels, min_scores, np.inf)
        results = device.put(np.ones((20, k))), device.put(np.zeros((20, k), int))
        cuda.store_edges(labels, edges, min_scores, labels, results, limits, np.inf)


@pytest.mark.parametrize("n_rows", [0, 1, 1024, 9000])
def test_list_positions(cuda_backend, monkeypatch, n_rows):
    from gpucluster._kernels.cuda.graph import subsets

    monkeypatch.setattr(subsets, "_get_chunk_size", lambda n_rows: 2048)
    mask = np.random.default_rng(0).random(n_rows) < 0.7
    for count in (None, int(mask.sum())):
        positions = subsets.list_positions(cuda_backend.put(mask), count)
        assert_array_equal(cuda_backend.get(positions), np.flatnonzero(mask))


@pytest.mark.parametrize("kind", ["random", "path", "star"])
def test_merge_labels(cuda_backend, kind):
    from gpucluster._kernels.cuda import merge_labels

    generator = np.random.default_rng(0)
    sources = np.arange(300)
    neighbors = {
        "random": np.where(sources % 3, generator.integers(300, size=300), -1),
        "path": np.where(sources % 140, sources - 1, -1),
        "star": np.full(300, 299),
    }[kind]
    hits = neighbors >= 0
    graph = coo_array((np.ones(hits.sum()), (sources[hits], neighbors[hits])), (300, 300))
    n_expected, expected = connected_components(graph, directed=False)
    labels = cuda_backend.put(np.append(sources, -1))
    labels, n_labels = merge_labels(labels, 300, *map(cuda_backend.put, (sources, neighbors)))
    assert n_labels == n_expected
    assert_array_equal(cuda_backend.get(labels), np.append(expected, -1))


def test_relabel_by_first_index(cuda_backend):
    from gpucluster._kernels.cuda import relabel_by_first_index

    labels, n_labels = relabel_by_first_index(cuda_backend.put([-1, 7, 2, 7, -1, 0, 2]), 9)
    assert (cuda_backend.get(labels).tolist(), n_labels) == ([-1, 0, 1, 0, -1, 2, 1], 3)


def test_cycle_of_tied_edges_loses_its_lowest_edge(cuda_backend):
    """Row 0 leads into the cycle 1, 3, 5, 2. Rows 4 and 6 form a cycle, and row 7 has no edge."""
    from gpucluster._kernels.cuda import contract_min_edges

    scores = [2, 1, 1, 1, 3, 1, 3, np.inf]
    edges = make_edges(cuda_backend.device, [5, 3, 1, 5, 6, 2, 4, -1], scores)
    labels, forest = contract_min_edges(cuda_backend.put(np.arange(8)), edges, edges.scores)
    assert cuda_backend.get(labels).tolist() == [0, 0, 0, 0, 1, 0, 1, 2]
    actual = sorted(zip(*(cuda_backend.get(field).tolist() for field in forest), strict=True))
    assert actual == [(0, 5, 2), (2, 1, 1), (3, 5, 1), (5, 2, 1), (6, 4, 3)]


def test_node_labels_ignore_excluded_rows(cuda_backend):
    from gpucluster._kernels.cuda import compute_node_labels

    labels = np.repeat([3, 3, 4, 5, 5], [16, 16, 15, 1, 5])
    labels[[2, 20]] = -1
    nodes = cuda_backend.get(compute_node_labels(cuda_backend.put(labels)))
    assert nodes[1:].tolist() == [-1, 3, -1, 3, 3, -1, 5]


CASES = [
    ("blobs", 3, "float32"),
    ("lattice", 2, "float32"),
    ("duplicates", 3, "float64"),
    ("offset", 1, "float64"),
    ("outlier", 6, "float32"),
    ("blobs", 12, "float32"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "n_features", "dtype"), CASES)
def test_fits_match_references(gpu, kind, n_features, dtype):
    X = make_samples(kind, 1500, n_features, dtype)
    expected = hierarchy.linkage(X.astype(float), "single")
    actual = linkage(gpu.put(X), "single").get()
    assert_allclose(actual[:, 2], expected[:, 2], rtol=1e-12)
    assert_array_equal(actual, linkage(X, "single", device="cpu"))

    eps = max(np.quantile(expected[:, 2], 0.9) * (1 + 1e-6), 1e-3)
    model = DBSCAN(eps, min_samples=4).fit(gpu.put(X))
    reference = cluster.DBSCAN(eps, min_samples=4, algorithm="kd_tree").fit(X.astype(float))
    cores = reference.core_sample_indices_
    assert_array_equal(model.core_sample_indices_.get(), cores)
    assert_array_equal(model.labels_.get()[cores], reference.labels_[cores])
    assert_array_equal(model.labels_.get(), DBSCAN(eps, min_samples=4, device="cpu").fit_predict(X))

    labels = HDBSCAN(8).fit_predict(gpu.put(X))
    assert_array_equal(labels.get(), HDBSCAN(8, device="cpu").fit_predict(X))
