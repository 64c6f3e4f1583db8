"""Linkage, compared by the sorted merge heights."""

from functools import partial

import numpy as np

from bench.benchmark import Benchmark, compare_values, format_shape, subsample_evenly, to_numpy
from bench.datasets import make_samples


def make_linkage(method, n_samples, n_features, target=2, kind="blobs"):
    def setup_gpucluster(data, device):
        from gpucluster import linkage

        return lambda: linkage(data["X"], method, device=device)[:, 2]

    def setup_genieclust(data):
        from genieclust import Genie

        # gini_threshold=1 is single linkage. Genie caches its last input, so each call gets a copy.
        return lambda: Genie(n_clusters=1, gini_threshold=1).fit(data["X"].copy()).distances_

    def setup_fastcluster(data):
        import fastcluster

        use_vectors = method in ("ward", "centroid", "median") and n_features < 64
        linkage = fastcluster.linkage_vector if use_vectors else fastcluster.linkage
        return lambda: linkage(data["X"], method)[:, 2]

    is_single = method == "single"
    return Benchmark(
        name=f"{method} linkage, {format_shape(n_samples, n_features, kind)}",
        make_data=lambda: {"X": make_samples(n_samples, n_features, kind, n_centers=20)},
        setup=setup_gpucluster,
        baselines={"genieclust": setup_genieclust}
        if is_single
        else {"fastcluster": setup_fastcluster},
        compare=partial(compare_values, rtol=1e-4),
        target=target,
        summarize=lambda heights, data: subsample_evenly(np.sort(to_numpy(heights))),
    )


BENCHMARKS = [
    make_linkage("single", 1_000_000, 2),
    make_linkage("single", 200_000, 8),
    make_linkage("single", 30_000, 64),
    make_linkage("ward", 100_000, 2, target=10),
    make_linkage("ward", 20_000, 16),
    make_linkage("average", 20_000, 16),
    make_linkage("complete", 20_000, 16),
]
