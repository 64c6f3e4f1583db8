import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list

from gpucluster import OPTICS, AgglomerativeClustering, choose_k, linkage, plot
from tests.support.data import make_samples


@pytest.fixture
def ax():
    return Figure().subplots()


def get_tick_labels(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


def test_dendrogram_collapses_merges_of_equal_height(ax):
    model = AgglomerativeClustering(linkage="single").fit(np.array([[1], [2], [5], [7], [9], [10]]))
    plot.dendrogram(model, labels="abcdef", ax=ax)
    assert sorted(line.get_ydata()[0] for line in ax.lines if np.ptp(line.get_xdata())) == [
        1,
        1,
        2,
        3,
    ]
    assert get_tick_labels(ax) == ["abcdef"[leaf] for leaf in leaves_list(model.linkage_)]


def test_dendrogram_truncates_to_max_leaves(ax):
    plot.dendrogram(linkage(make_samples("blobs", 3000, 2), "ward"), max_leaves=12, ax=ax)
    leaf_sizes = [int(text.strip("()").replace(",", "")) for text in get_tick_labels(ax)]
    assert (len(leaf_sizes), sum(leaf_sizes)) == (12, 3000)


@pytest.mark.parametrize("n_features", [1, 2, 9])
@pytest.mark.parametrize("n_samples", [50, 30_000])
def test_clusters(ax, n_samples, n_features):
    X = make_samples("blobs", n_samples, n_features)
    # The names are invalid mathtext, so drawing fails unless they are escaped.
    plot.clusters(X, np.arange(n_samples) % 3 - 1, names=["$\\invalid$"] * n_features, ax=ax)
    ax.figure.draw_without_rendering()
    assert ax.get_title() == f"{n_samples:,} samples in 2 clusters"
    assert len(ax.images) == (n_samples > 50)
    assert ("principal component 1" in ax.get_xlabel()) == (n_features > 2)
    assert "noise" in ax.get_legend().texts[0].get_text()


def test_k_distance_plots_sorted_core_distances(ax):
    plot.k_distance(np.arange(10.0)[:, None], 3, ax=ax)
    assert ax.lines[0].get_ydata().tolist() == [1] * 8 + [2] * 2


def test_reachability_has_one_bar_per_sample(ax):
    model = OPTICS().fit(make_samples("uniform", 60, 2))
    heights = [bar.get_height() for bar in plot.reachability(model, ax=ax).patches]
    assert heights[1:] == model.reachability_[model.ordering_][1:].tolist()


def test_k_scores_plots_silhouette_first():
    choice = choose_k(make_samples("blobs", 100, 2), [2, 3, 4], random_state=0)
    axes = plot.k_scores(choice, ax=Figure().subplots(2, 2))
    assert axes[0, 0].lines[0].get_ydata().tolist() == choice.silhouette


def test_segments_marks_boundaries(ax):
    plot.segments(np.zeros((4, 6)), np.tile([0, 0, 0, 1, 1, 1], (4, 1)), ax=ax)
    assert np.flatnonzero(ax.images[0].get_array().any(axis=(0, 2))).tolist() == [3]
