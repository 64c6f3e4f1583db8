"""The definition of a benchmark, and the helpers that the cases share."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

LIBRARY = "gpucluster"

type Setup = Callable[..., Callable[[], Any]]


def to_numpy(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if type(array).__module__.startswith("cupy") else np.asarray(array)


def to_torch(array):
    import torch

    return torch.as_tensor(array, device="cuda")


def to_cupy(array):
    import cupy

    return cupy.asarray(array)


@dataclass
class Benchmark:
    """One job, with gpucluster's implementation of it and those of the baselines.

    An implementation is a setup function that returns the function to time: `setup(data, device)`
    for gpucluster, and `baselines[name](data)` for a baseline. Each imports its own library, so
    that the import counts toward its cold time and a missing library affects no other.

    Outside the timing, `summarize(result, data)` reduces a result, and `compare(actual, expected)`
    takes the summaries of gpucluster and of a baseline and returns `(agrees, note)`.
    """

    name: str
    make_data: Callable[[], dict[str, Any]]
    setup: Setup
    baselines: dict[str, Setup]
    compare: Callable[[Any, Any], tuple[bool, str]]
    # The minimum speedup over the fastest baseline.
    target: float | None = 2
    summarize: Callable[[Any, Any], Any] = lambda result, data: to_numpy(result)
    gpu_baselines: dict[str, Setup] = field(default_factory=dict)
    # (n_bytes, n_operations) of the unpruned algorithm, for its roofline time on a GPU.
    work: tuple[float, float] | None = None
    # The maximum time on the device, excluding sequential host code. It replaces `target`.
    target_seconds: float | None = None


def bind_setup(api_name, setup, **bound_options):
    """Return a setup function that imports `api_name` and calls `setup(api, data, **options)`.

    `api_name` names a class or function as "module:attribute". `options` holds `bound_options`,
    and `device` for gpucluster.
    """
    return lambda data, **options: setup(
        pkgutil.resolve_name(api_name), data, **bound_options, **options
    )


def make_sklearn_benchmark(name, make_data, setup, sklearn_path, compare, **fields):
    """Return a benchmark of a class or function that has the same name in both libraries.

    `sklearn_path` is relative to `sklearn`, such as "cluster:KMeans". See `bind_setup` for `setup`.
    """
    setup_gpucluster = bind_setup(f"{LIBRARY}:{sklearn_path.split(':')[1]}", setup)
    baselines = {"scikit-learn": bind_setup(f"sklearn.{sklearn_path}", setup)}
    return Benchmark(name, make_data, setup_gpucluster, baselines, compare, **fields)


def subsample_evenly(values, max_count=10**6):
    """Return at most `max_count` values: comparing more would take longer than the job."""
    return values[:: -(-len(values) // max_count)]


def compare_values(actual, expected, rtol):
    """Compare two arrays by their maximum relative difference."""
    actual = np.asarray(actual, float)
    magnitudes = np.maximum(np.abs(actual), 1e-3 * np.abs(actual).mean())
    max_error = np.max(np.abs(actual - np.asarray(expected, float)) / magnitudes)
    return bool(max_error <= rtol), f"within {max_error:.0e}"


def compare_costs(actual, expected, cost_name, rtol):
    """Agree if `actual` is lower than `expected`, or higher by at most `rtol`."""
    return bool(actual <= expected * (1 + rtol)), f"{cost_name} {expected / actual - 1:+.1%}"


def compare_partitions(actual, expected, min_ari):
    from sklearn.metrics import adjusted_rand_score

    ari = adjusted_rand_score(actual, expected)
    return bool(ari >= min_ari), f"ARI {ari:.4f}"


def format_count(value):
    if value >= 10**6:
        return f"{value / 10**6:g}M"
    return f"{value / 10**3:g}k" if value >= 10**4 else str(value)


def format_shape(n_samples, n_features, kind="blobs", dtype="float32"):
    """Return a text such as "200k×128 uniform". The default `kind` and `dtype` are omitted."""
    qualifiers = [word for word in (kind, dtype) if word not in ("blobs", "float32")]
    return " ".join([f"{format_count(n_samples)}×{n_features}", *qualifiers])
