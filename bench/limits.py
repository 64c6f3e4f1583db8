"""Time and peak memory at scale, on degenerate inputs and at startup, in one process per case."""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import gpucluster as gc
from bench.datasets import make_samples
from bench.report import write_json

# Maps each case's name to a function that runs it and returns its figures as text.
CASES = {}


def register_case(name):
    return partial(CASES.setdefault, name)


def time_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def get_peak_rss():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_fit(model, X):
    model.fit(X[:30_000])  # Load the kernels.
    return f"{time_call(model.fit, X):.2f} s, {get_peak_rss() / 1e9:.2f} GB"


def measure_scaling(job, n_samples, n_features):
    """Compare the time and traced working memory for `n_samples` and for `10 * n_samples`."""
    seconds = []
    peak_bytes = []
    job(make_samples(n_samples, n_features))  # Load the kernels.
    for X in (make_samples(n_samples, n_features), make_samples(10 * n_samples, n_features)):
        tracemalloc.start()
        job(X)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        seconds.append(min(time_call(job, X) for _ in range(3)))
    return (
        f"{seconds[0]:.3f} s to {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f}×); "
        f"memory {peak_bytes[1] / peak_bytes[0]:.1f}×"
    )


def run_in_subprocess(code, cache_directory):
    """Return the numbers that `code` prints."""
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, env=environment, capture_output=True, check=True)
    return [float(token) for token in process.stdout.split()]


@register_case("New process: import, then k-means of 1000×8")
def measure_startup():
    code = "import gpucluster, numpy; gpucluster.KMeans().fit(numpy.random.rand(1000, 8))"
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = time_call(run_in_subprocess, code, cache_directory)
        return f"{seconds:.2f} s; {len(os.listdir(cache_directory))} files compiled"


@register_case("K-means of 1M×32, k = 64: first ever fit; first in a later process; warm")
def measure_first_fit():
    code = (
        "from bench.limits import gc, make_samples, time_call; X = make_samples(10**6, 32); "
        "print(*(time_call(gc.KMeans(64, random_state=0).fit, X) for _ in range(2)))"
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        uncached_seconds, _ = run_in_subprocess(code, cache_directory)
        cached_seconds, warm_seconds = run_in_subprocess(code, cache_directory)
    return f"{uncached_seconds:.1f} s; {cached_seconds:.2f} s; {warm_seconds:.2f} s"


@register_case("K-means of 10M×32, k = 1024, 20 iterations")
def measure_large_kmeans():
    X = make_samples(10**7, 32)
    figures = measure_fit(gc.KMeans(1024, max_iter=20), X)
    return f"{figures}: {get_peak_rss() / X.nbytes:.2f}× the input"


@register_case("K-means of an 8 GB memory map (62.5M×32, k = 64, 5 iterations) under a 1 GB budget")
def measure_memory_map():
    block = make_samples(10**6 // 2, 32)
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "samples").open("wb") as file:
            for _ in range(125):
                file.write(block)
        X = np.memmap(file.name, np.float32, "r").reshape(-1, 32)
        gc.config(memory="1GB")
        tracemalloc.start()
        seconds = time_call(gc.KMeans(64, max_iter=5).fit, X)
    return f"{seconds:.0f} s, {tracemalloc.get_traced_memory()[1] / 1e9:.2f} GB allocated"


@register_case("K-means predict on more than 2³¹ values (17M×128)")
def check_64_bit_offsets():
    X = np.zeros((17_000_000, 128), np.float32)
    X[-2:] = [[1], [2]]
    model = gc.KMeans(3, init=X[-3:]).fit(X[-3:])
    return f"the last rows get labels {model.predict(X)[-3:].tolist()}"


@register_case("DBSCAN of 20M×3, eps 0.06")
def measure_large_dbscan():
    return measure_fit(gc.DBSCAN(0.06, min_samples=10), make_samples(2 * 10**7, 3, n_centers=20))


@register_case("DBSCAN of 1M×3: blobs; identical rows; an eps that covers all")
def measure_degenerate_dbscan():
    blobs = make_samples(10**6, 3, n_centers=20)
    inputs = [(0.17, blobs), (0.17, 0 * blobs), (99, blobs)]
    calls = [(gc.DBSCAN(eps, min_samples=10).fit, X) for eps, X in inputs]
    return "; ".join(f"{min(time_call(fit, X) for _ in range(2)):.2f} s" for fit, X in calls)


@register_case("OPTICS of 500k×3")
def measure_large_optics():
    return measure_fit(gc.OPTICS(), make_samples(500_000, 3, n_centers=20))


@register_case("Ward of 1M×2")
def measure_large_ward():
    return measure_fit(gc.AgglomerativeClustering(), make_samples(10**6, 2, n_centers=20))


@register_case("Ward of 100k×2: evenly spaced; growing gaps; 98% duplicates")
def measure_degenerate_ward():
    line = np.column_stack([np.arange(100_000.0), np.zeros(100_000)])
    inputs = [line, line**2, make_samples(100_000, 2, "duplicates")]
    return "; ".join(measure_fit(gc.AgglomerativeClustering(), X) for X in inputs)


@register_case("Leader of 1M rows: 2 features; 32 features")
def measure_large_leader():
    fits = [
        (gc.LeaderClustering(threshold), make_samples(10**6, n_features))
        for threshold, n_features in ((0.05, 2), (7, 32))
    ]
    return "; ".join(
        f"{measure_fit(model, X)} for {model.n_clusters_:,} clusters" for model, X in fits
    )


def _make_fit(estimator_name, *arguments, **options):
    return lambda X: getattr(gc, estimator_name)(*arguments, **options).fit(X)


def _label_quadrants(X):
    return (X[:, :2] > 0) @ [1, 2]


# (name, n_samples, n_features): job
_SCALING_JOBS = {
    ("10 nearest", 10**6, 3): lambda X: gc.NearestNeighbors(10).fit(X).kneighbors(),
    ("10 nearest, 2000 queries", 50_000, 64): lambda X: (
        gc.NearestNeighbors(10).fit(X).kneighbors(X[:2000])
    ),
    ("K-means, k = 64, 20 iterations", 300_000, 16): _make_fit(
        "KMeans", 64, max_iter=20, tol=0, random_state=0
    ),
    ("Mini-batch k-means, k = 64", 300_000, 16): _make_fit("MiniBatchKMeans", 64, random_state=0),
    ("ISODATA, 10 iterations", 200_000, 8): _make_fit("ISODATA", 20, max_iter=10, random_state=0),
    ("Leader, threshold 1", 200_000, 2): _make_fit("LeaderClustering"),
    ("Max-min, theta 0.1", 200_000, 2): _make_fit("MaxMinClustering", 0.1),
    ("Mixture, 8 components, 5 steps", 200_000, 8): _make_fit(
        "GaussianMixture", 8, max_iter=5, init_params="random", tol=0, random_state=0
    ),
    ("SLIC, 1000 segments", 400_000, 3): lambda X: gc.slic(X.reshape(-1, 1000, 3), 1000),
    # Scale eps to keep the neighbor count constant: a fixed eps would turn noise into clusters.
    ("DBSCAN, equally full neighbourhoods", 200_000, 3): lambda X: gc.DBSCAN(
        13 / len(X) ** (1 / 3)
    ).fit(X),
    ("HDBSCAN", 100_000, 3): _make_fit("HDBSCAN", 50, 10),
    ("OPTICS", 50_000, 3): _make_fit("OPTICS"),
    ("Single linkage", 200_000, 2): lambda X: gc.linkage(X),
    ("Ward", 100_000, 2): lambda X: gc.linkage(X, "ward"),
    ("Bisecting, 16 clusters", 200_000, 8): _make_fit(
        "DivisiveClustering", 16, method="bisecting", random_state=0
    ),
    ("Nearest centroid", 300_000, 16): lambda X: (
        gc.NearestCentroid().fit(X, _label_quadrants(X)).predict(X)
    ),
    ("Calinski-Harabasz", 500_000, 16): lambda X: gc.calinski_harabasz_score(
        X, _label_quadrants(X)
    ),
    ("Silhouette (quadratic time)", 6000, 16): lambda X: gc.silhouette_score(
        X, _label_quadrants(X)
    ),
    ("Centroid linkage (quadratic time)", 4000, 4): lambda X: gc.linkage(X, "centroid"),
    ("Average linkage (quadratic)", 1500, 4): lambda X: gc.linkage(X, "average"),
    ("DIANA (quadratic)", 1000, 4): _make_fit("DivisiveClustering"),
}
CASES |= {
    f"{name}: {n_samples:,}×{n_features}, then ten times the rows": partial(
        measure_scaling, job, n_samples, n_features
    )
    for (name, n_samples, n_features), job in _SCALING_JOBS.items()
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.limits", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex that selects cases")
    parser.add_argument("--json", type=Path, help="merge the results into this file")
    parser.add_argument("--run-case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_case:
        gc.config(kernels="tuned")
        print(CASES[options.run_case]())
        return
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in filter(re.compile(options.pattern).search, CASES):
        command = [sys.executable, "-m", "bench.limits", "--run-case", name]
        process = subprocess.run(command, capture_output=True, text=True)
        results[name] = process.stdout.strip() or f"FAILED: {process.stderr.strip()[-300:]}"
        print(f"{name}\n  {results[name]}", flush=True)
    write_json({name: results[name] for name in CASES if name in results}, options.json)


if __name__ == "__main__":
    main()
