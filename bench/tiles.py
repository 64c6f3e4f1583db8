"""Sweep the tile sizes of the CUDA kernels on this GPU, and print the fastest of each.

Each round tries every size that differs from the best so far in one field. Processes compile a
round's kernels in parallel, and then each size is timed alone. Copy the results to this GPU's
column of gpucluster/_kernels/cuda/tile_sizes.py.
"""

import argparse
import functools
import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import gpucluster
from bench.benchmark import to_cupy, to_numpy
from bench.datasets import make_samples
from bench.report import describe_machine
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.threads import get_thread_count
from gpucluster._kernels import selection

# A size must be faster by this factor, so that noise does not select it.
_MIN_SPEEDUP = 1.02
_LIMITS = {
    "block_m": (16, 2048),
    "block_n": (16, 256),
    "block_k": (16, 128),
    "num_warps": (1, 16),
    "num_stages": (1, 5),
}
_ALL_FIELDS = tuple(_LIMITS)


def _run_lloyd(X, k):
    k = min(k, len(X) // 16)
    return gpucluster.KMeans(k, init=X[:k], max_iter=5, tol=0).fit(X).labels_


def _run_seeding(X, k):
    k = min(k, len(X) // 16)
    return gpucluster.KMeans(k, max_iter=1, random_state=0).fit(X).labels_


def _run_search(X, n_queries, metric="euclidean"):
    model = gpucluster.NearestNeighbors(n_neighbors=10, metric=metric).fit(X)
    return model.kneighbors(X[:n_queries], return_distance=False)


def _run_single_linkage(X):
    return gpucluster.linkage(X)[:, 2]


def _run_matrix(X):
    return gpucluster.pairwise_distances(X, X[::-1].copy())


def _run_mixture(X):
    model = gpucluster.GaussianMixture(
        32, max_iter=3, tol=0, init_params="random_from_data", random_state=0
    )
    return model.fit(X).weights_


def _define_job(run, n_samples, n_features, *arguments, fields=_ALL_FIELDS, **data_options):
    """Return (a function that makes a timed call at a given scale, the fields to sweep)."""

    def make_call(scale):
        X = to_cupy(make_samples(max(int(n_samples * scale), 64), n_features, **data_options))
        return functools.partial(run, X, *arguments)

    return make_call, fields


# For each row of TILE_SIZES, a job that depends on it.
JOBS = {
    "assign": _define_job(_run_lloyd, 10**6, 128, 4096, kind="uniform"),
    "assign, wide": _define_job(_run_lloyd, 250_000, 768, 1024, kind="uniform"),
    "assign, few features": _define_job(
        _run_lloyd, 2 * 10**7, 3, 64, fields=("block_m", "num_warps")
    ),
    "assign, local": _define_job(_run_lloyd, 10**6, 128, 1024, fields=_ALL_FIELDS[1:]),
    "assign, local, wide": _define_job(_run_lloyd, 250_000, 768, 1024, fields=_ALL_FIELDS[1:]),
    "assign, refine": _define_job(
        _run_lloyd, 10**6, 128, 1024, kind="uniform", fields=("block_m", "block_k", "num_warps")
    ),
    "compare centers": _define_job(_run_lloyd, 200_000, 128, 8192),
    "seeding": _define_job(
        _run_seeding, 100_000, 128, 4096, fields=("block_m", "block_k", "num_warps")
    ),
    "search": _define_job(_run_search, 500_000, 128, 50_000, kind="uniform"),
    "search, wide": _define_job(_run_search, 200_000, 768, 20_000, kind="uniform"),
    "search, wide, labels": _define_job(_run_single_linkage, 50_000, 768),
    "cells": _define_job(_run_search, 200_000, 32, 20_000, "manhattan", fields=("block_m",)),
    "matrix": _define_job(_run_matrix, 4000, 64),
    "matrix, converted": _define_job(_run_matrix, 20_000, 128),
    "matrix, float64": _define_job(_run_matrix, 10_000, 128, dtype="float64"),
    # A GPU uses either the two rows with digits or the two without.
    **{
        name: _define_job(_run_mixture, 2 * 10**6, 16)
        for name in ("densities", "densities, digits", "moments", "moments, digits")
    },
}


def list_neighbors(tile, fields):
    """Return the sizes that differ from `tile` by one step in one of `fields`."""
    neighbors = []
    for field in fields:
        value = getattr(tile, field)
        steps = (value - 1, value + 1) if field == "num_stages" else (value // 2, value * 2)
        low, high = _LIMITS[field]
        neighbors += [tile._replace(**{field: step}) for step in steps if low <= step <= high]
    return neighbors


@functools.lru_cache(maxsize=1)
def _get_call(name, scale):
    return JOBS[name][0](scale)


def time_tile(name, tile, scale, n_repeats):
    """Return the fastest time after a first call and the result, or None if `tile` cannot build."""
    import cupy

    from gpucluster._kernels.cuda.tile_sizes import TILE_SIZES

    original = TILE_SIZES[name]
    TILE_SIZES[name] = (tuple(tile),) * len(original)
    call = _get_call(name, scale)
    durations = []
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "The CUDA kernel")
            for _ in range(n_repeats + 1):
                start = time.perf_counter()
                result = call()
                cupy.cuda.runtime.deviceSynchronize()
                durations.append(time.perf_counter() - start)
    except RuntimeWarning:
        selection.get_tuned_backend.cache_clear()  # that backend would skip the kernel from now on
        selection._get_cuda_backend.cache_clear()
        return None
    finally:
        TILE_SIZES[name] = original
    return min(durations[1:], default=0), to_numpy(result[:1000])


def sweep_tiles(name, options, pool):
    """Return the fastest size found, and its speedup over the table's."""
    from gpucluster._kernels.cuda.tile_sizes import get_tile_size

    best = get_tile_size(name)
    initial_seconds, expected = time_tile(name, best, options.scale, options.repeats)
    seconds = {best: initial_seconds}
    for _ in range(options.rounds):
        tiles = [tile for tile in list_neighbors(best, JOBS[name][1]) if tile not in seconds]
        if name.startswith("matrix"):
            tiles = [tile for tile in tiles if tile.block_n <= 64]
        compile_tile = functools.partial(time_tile, name, scale=options.scale, n_repeats=0)
        for tile, is_built in zip(tiles, list(pool.map(compile_tile, tiles)), strict=True):
            seconds[tile] = np.inf
            if is_built:
                seconds[tile], actual = time_tile(name, tile, options.scale, options.repeats)
                np.testing.assert_allclose(actual, expected, 2e-4, err_msg=f"{name}: {tile}")
        if seconds[best] < _MIN_SPEEDUP * min(seconds.values()):
            break
        best = min(seconds, key=seconds.get)
    return best, initial_seconds / seconds[best]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.tiles", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex that selects rows")
    parser.add_argument("--scale", type=float, default=1, help="fraction of each job's samples")
    parser.add_argument("--rounds", type=int, default=3, help="maximum rounds for a row")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls for a size")
    parser.add_argument(
        "--jobs", type=int, default=min(get_thread_count(), 10), help="processes that compile"
    )
    options = parser.parse_args(arguments)
    if error := get_cuda_error():
        parser.error(f"the sweep requires a GPU: {error}")
    print(describe_machine(has_gpu=True))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in JOBS:
            if re.search(options.pattern, name):
                tile, speedup = sweep_tiles(name, options, pool)
                print(f"{name}: {tuple(tile)}, {speedup:.2f}× the table's speed", flush=True)


if __name__ == "__main__":
    main()
