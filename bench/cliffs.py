"""Performance cliffs: the cost of degenerate inputs, relative to typical ones of the same size."""

import argparse
import json
import re
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse

import gpucluster as gc
from bench.datasets import make_samples, make_text
from bench.report import describe_machine, write_json


def measure_seconds(job, data):
    """Return the minimum time of two to five calls, stopping after about two seconds."""
    durations = []
    while len(durations) < 2 or (len(durations) < 5 and sum(durations) < 2):
        start = time.perf_counter()
        job(data)
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_peak_bytes(job, data):
    job(data)
    tracemalloc.start()
    job(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


class Cliff(NamedTuple):
    name: str
    job: Callable
    make_input: Callable
    make_typical_input: Callable
    measure_cost: Callable = measure_seconds
    max_ratio: float = 3


def make_with_timestamps(n_features=8):
    X = make_samples(30_000, n_features, dtype="float64")
    X[:, 0] = 1.7e9 + 1e7 * np.random.default_rng(0).integers(4, size=len(X))
    return X


def make_with_outlier():
    X = make_samples(30_000, 8, dtype="float64")
    X[12_345, 3] = 1e30
    return X


def make_lognormal_norms():
    generator = np.random.default_rng(0)
    return generator.normal(size=(2000, 20)) * generator.lognormal(0, 2, (2000, 1))


def make_hashed_text():
    text = make_text(200, 20_000)
    columns = np.sort(np.random.default_rng(0).choice(2**20, 20_000, replace=False))
    return scipy.sparse.csr_array((text.data, columns[text.indices], text.indptr), (200, 2**20))


def make_integer_labels(n_classes):
    return make_samples(60_000, 3), np.arange(60_000) % n_classes


def make_string_labels(first_label):
    return make_samples(200_000, 3), [first_label, *["a", "b"] * 99_999, "a"]


def run_classifier(data):
    X, y = data
    return gc.KNeighborsClassifier().fit(X, y).predict(X)


def fit_default_kmeans(shape, k, breathing):
    gc.KMeans(k, breathing=breathing, random_state=0).fit(make_samples(*shape))


def iterate_cliffs():
    jobs = {
        "HDBSCAN": lambda X: gc.HDBSCAN(50, 10).fit(X),
        "OPTICS": lambda X: gc.OPTICS().fit(X),
        "single linkage": gc.linkage,
        "10 nearest": lambda X: gc.NearestNeighbors(10).fit(X).kneighbors(),
        "k-means": lambda X: gc.KMeans(100, init=X[:100], max_iter=20, tol=0).fit(X),
    }
    inputs = {"four dates": make_with_timestamps, "one cell of 1e30": make_with_outlier}
    for job_name, job in jobs.items():
        yield Cliff(
            f"{job_name}, 20k×7 with four distinct rows",
            job,
            lambda: make_samples(4, 7)[np.arange(20_000) % 4],
            lambda: make_samples(20_000, 7),
        )
        for input_name, make_input in inputs.items():
            yield Cliff(
                f"{job_name}, 30k×8 with {input_name}",
                job,
                make_input,
                lambda: make_samples(30_000, 8, dtype="float64"),
            )
    for job_name in ("HDBSCAN", "10 nearest"):
        yield Cliff(
            f"{job_name}, 30k×20 with four dates",
            jobs[job_name],
            lambda: make_with_timestamps(20),
            lambda: make_samples(30_000, 20, dtype="float64"),
        )
    fit_sparse_kmeans = gc.KMeans(8, random_state=0).fit
    yield from [
        Cliff(
            "HDBSCAN, 320k×8 in blobs of 100 rows",
            jobs["HDBSCAN"],
            lambda: make_samples(320_000, 8, n_centers=3200),
            lambda: make_samples(320_000, 8),
        ),
        Cliff(
            "Ward, 100k×1 with growing gaps",
            lambda X: gc.linkage(X, "ward"),
            lambda: np.arange(100_000.0)[:, None] ** 2,
            lambda: make_samples(100_000, 1, dtype="float64"),
        ),
        Cliff(
            "DIANA, 2000×20 with lognormal row scales",
            gc.DivisiveClustering().fit,
            make_lognormal_norms,
            lambda: make_samples(2000, 20, dtype="float64"),
        ),
        Cliff(
            "memory of a diagonal mixture, 200×4000, against 800×1000",
            gc.GaussianMixture(2, covariance_type="diag", random_state=0).fit,
            lambda: make_samples(200, 4000),
            lambda: make_samples(800, 1000),
            measure_peak_bytes,
        ),
        Cliff(
            "k-NN vote, 60k×3 with 15,000 classes",
            run_classifier,
            lambda: make_integer_labels(15_000),
            lambda: make_integer_labels(10),
        ),
        Cliff(
            "sparse k-means, 200×2²⁰ of hashed text, against 200×20k",
            fit_sparse_kmeans,
            make_hashed_text,
            lambda: make_text(200, 20_000),
        ),
        Cliff(
            "sparse k-means, 20k×50k with eight distinct rows",
            fit_sparse_kmeans,
            lambda: make_text(8, 50_000)[np.arange(20_000) % 8],
            lambda: make_text(20_000, 50_000),
        ),
        Cliff(
            "memory of a classifier, 200k labels of which one has 1000 characters",
            run_classifier,
            lambda: make_string_labels("c" * 1000),
            lambda: make_string_labels("c"),
            measure_peak_bytes,
        ),
        Cliff(
            "memory of k-means predict, 1M×32 in Fortran order",
            lambda X: gc.KMeans(8, init=X[:8]).fit(X[:8]).predict(X),
            lambda: np.asfortranarray(make_samples(1_000_000, 32)),
            lambda: make_samples(1_000_000, 32),
            measure_peak_bytes,
        ),
    ]
    for n_samples, n_features, k in ((100_000, 2, 500), (100_000, 32, 2000), (200_000, 8, 10_000)):
        # The input of these jobs is the value of `breathing`.
        yield Cliff(
            f"default k-means, {n_samples // 1000}k×{n_features}, k = {k}, against no breathing",
            partial(fit_default_kmeans, (n_samples, n_features), k),
            lambda: True,
            lambda: False,
            max_ratio=2,
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.cliffs", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex that selects cases")
    parser.add_argument("--json", type=Path, help="merge the results into this file")
    options = parser.parse_args()
    run = {"machine": describe_machine(), "cases": {}}
    if options.json and options.json.exists():
        run["cases"] = json.loads(options.json.read_text())["cases"]
    gc.config(kernels="tuned")
    warnings.simplefilter("ignore")
    for cliff in iterate_cliffs():
        if re.search(options.pattern, cliff.name):
            cost = cliff.measure_cost(cliff.job, cliff.make_input())
            typical_cost = cliff.measure_cost(cliff.job, cliff.make_typical_input())
            ratio = cost / typical_cost
            print(f"{ratio:6.2f}×  {cost:9.3g} {typical_cost:9.3g}  {cliff.name}", flush=True)
            record = {"cost": cost, "ordinary cost": typical_cost, "limit": cliff.max_ratio}
            run["cases"][cliff.name] = record
            write_json(run, options.json)


if __name__ == "__main__":
    main()
