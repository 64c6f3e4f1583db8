"""Count a job's operations, synchronizations and transfers on array-api-strict's second device."""

import contextlib
import functools
import inspect
import types
import warnings
from dataclasses import dataclass, field

import array_api_strict
import numpy as np
import pytest

import gpucluster as g
from gpucluster._arrays.devices import Device, get_device
from tests.kernels.cuda.cases import RUNNERS
from tests.support.data import make_samples

STRICT_ARRAY = type(array_api_strict.zeros(1))
N_SAMPLES = 100_000


@dataclass
class DeviceProfile:
    n_primitive_calls: int = 0
    n_operations: int = 0
    n_uploaded: int = 0
    # The number of values that each synchronization copied to the host.
    synchronizations: list = field(default_factory=list)


def to_device(array):
    return array_api_strict.asarray(array, device=array_api_strict.Device("device1"))


@contextlib.contextmanager
def profile_device():
    profile = DeviceProfile()

    def add_hook(target, name, hook):
        original = getattr(target, name)

        def call_with_hook(*arguments, **options):
            hook(*arguments)
            return original(*arguments, **options)

        is_bound = inspect.ismethod(original)
        patch.setattr(target, name, staticmethod(call_with_hook) if is_bound else call_with_hook)

    def count_operation(*_):
        profile.n_operations += 1

    def count_upload(device, array, *_):
        if get_device(array) != device and device.xp is array_api_strict:
            profile.n_uploaded += array.size

    # CuPy scatters on the device; only array-api-strict needs a transfer to the host for that.
    def update_in_place(update, *arrays):
        update(np, *map(_unwrap_arrays, arrays))
        count_operation()

    with pytest.MonkeyPatch.context() as patch:
        for name in ("__bool__", "__int__", "__float__", "__index__"):
            add_hook(STRICT_ARRAY, name, lambda *_: profile.synchronizations.append(1))
        for name in ("nonzero", "unique_values", "unique_inverse", "unique_counts", "repeat"):
            add_hook(array_api_strict, name, lambda *_: profile.synchronizations.append(1))
        add_hook(STRICT_ARRAY, "__dlpack__", lambda x: profile.synchronizations.append(x.size))
        add_hook(STRICT_ARRAY, "_new", lambda values, *_: values.base is None and count_operation())
        add_hook(STRICT_ARRAY, "__setitem__", count_operation)
        add_hook(Device, "put", count_upload)
        patch.setattr("gpucluster._arrays.ops._update_in_place", update_in_place)
        patch.setattr("gpucluster._arrays.memory._HOST_BLOCK_BYTES", 2**29)
        yield profile


def _unwrap_arrays(value):
    """Replace each strict array in `value` with its NumPy array, without a counted transfer."""
    if isinstance(value, tuple):
        items = map(_unwrap_arrays, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return getattr(value, "_array", value)


def _make_counting_backend(profile):
    """Return a backend that counts each primitive call once, like a kernel launch."""
    from gpucluster._kernels import cpu

    def call_primitive(name, *arguments):
        result = getattr(cpu, name)(*_unwrap_arrays(arguments))
        n_operations = profile.n_operations
        if result is not None:
            result = tuple(map(to_device, result)) if type(result) is tuple else to_device(result)
        profile.n_primitive_calls += 1
        profile.n_operations = n_operations
        return result

    primitives = {name: functools.partial(call_primitive, name) for name in RUNNERS}
    return types.SimpleNamespace(NAME="counting", **primitives)


def _make_score_job(model):
    return lambda X, y: model.fit(X, y).score(X, y)


def _make_fit_job(model):
    return lambda X, y: model.fit(X)


_FIXED_ITERATIONS = {"max_iter": 20, "tol": 0}
# Each job, and the maximum number of values per sample that it may transfer, for its sequential
# steps on the host and for subsamples.
JOBS = {
    "k-means, 20 iterations": (
        _make_fit_job(g.KMeans(init="random", n_init=1, **_FIXED_ITERATIONS)),
        0.01,
    ),
    "k-means, defaults": (_make_fit_job(g.KMeans()), 2),
    "mini-batch k-means, defaults": (_make_fit_job(g.MiniBatchKMeans()), 4),
    "ISODATA": (_make_fit_job(g.ISODATA()), 4),
    "max-min": (_make_fit_job(g.MaxMinClustering()), 0.01),
    "mixture, 20 steps": (
        _make_fit_job(g.GaussianMixture(8, init_params="random", **_FIXED_ITERATIONS)),
        0.1,
    ),
    "k-NN classifier": (_make_score_job(g.KNeighborsClassifier()), 0.01),
    "k-NN, Mahalanobis": (_make_score_job(g.KNeighborsClassifier(metric="mahalanobis")), 0.01),
    "nearest centroid": (_make_score_job(g.NearestCentroid()), 0.01),
    "nearest centroid, Hamming": (_make_score_job(g.NearestCentroid("hamming")), 0.01),
    "prototypes": (_make_score_job(g.PrototypeClassifier()), 2),
    "Calinski-Harabasz": (g.calinski_harabasz_score, 0.01),
    "Davies-Bouldin": (g.davies_bouldin_score, 0.01),
    "DBSCAN": (_make_fit_job(g.DBSCAN(0.3)), 1),
    "HDBSCAN": (_make_fit_job(g.HDBSCAN()), 12),
    "OPTICS": (_make_fit_job(g.OPTICS()), 35),
    "single linkage": (_make_fit_job(g.AgglomerativeClustering(linkage="single")), 12),
    "Ward": (_make_fit_job(g.AgglomerativeClustering()), 5),
    "bisecting, 8 clusters": (_make_fit_job(g.DivisiveClustering(8, method="bisecting")), 3),
    "leader": (_make_fit_job(g.LeaderClustering()), 25),
}


def profile_job(name):
    X = make_samples("blobs", N_SAMPLES, 3, "float32")
    y = to_device((np.median(X, axis=0) < X).sum(axis=1))
    X = to_device(X)
    np.random.seed(0)
    with (
        profile_device() as profile,
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(action="ignore"),
    ):
        backend = _make_counting_backend(profile)
        patch.setattr("gpucluster._kernels.selection.get_tuned_backend", lambda device: backend)
        JOBS[name][0](X, y)
    return profile
