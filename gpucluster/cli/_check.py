"""`check`: list the installed packages, and compare each device with the reference results."""

import argparse
import importlib.metadata
import importlib.util
import itertools
import platform
from typing import Any

import gpucluster
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.devices import HOST, Device, get_cuda_device
from gpucluster._arrays.memory import format_bytes, get_free_memory
from gpucluster._arrays.threads import get_thread_count

_PACKAGES = ("numpy", "scipy", "scikit-learn", "numba", "cupy-cuda12x", "cupy-cuda13x", "triton")


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check", help="List the devices, and compare each one's results with the CPU's."
    )
    parser.add_argument(
        "--quick", action="store_true", help="check float32 only, which compiles less"
    )
    parser.set_defaults(run=_run_check)


def _run_check(options: argparse.Namespace) -> int:
    print(f"gpucluster {gpucluster.__version__}, Python {platform.python_version()}")
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            print(f"  {package} {distribution.version}")
    dtypes = ["float32"] if options.quick else ["float32", "float64"]
    print(f"cpu: {platform.machine()}, {get_thread_count()} threads, {_format_free_memory(HOST)}")
    n_failures = _compare_jobs(HOST, dtypes)
    if error := get_cuda_error():
        print(f"cuda: none ({error})")
    else:
        from cupy.cuda import runtime

        for index in range(runtime.getDeviceCount()):
            device = get_cuda_device(index)
            name = runtime.getDeviceProperties(index)["name"].decode()
            capability = device.handle.compute_capability
            print(f"{device.name}: {name}, sm_{capability}, {_format_free_memory(device)}")
            if importlib.util.find_spec("triton") is None:
                print("  Triton is not installed, so this device uses the portable backend")
            n_failures += _compare_jobs(device, dtypes)
    print(
        f"{n_failures} job(s) FAILED"
        if n_failures
        else "Every job agrees with the portable backend on the CPU."
    )
    return int(n_failures > 0)


def _format_free_memory(device: Device) -> str:
    return f"{format_bytes(get_free_memory(device))} free"


def _compare_jobs(device: Device, dtypes: list[str]) -> int:
    """Print a line for each job, and return the number of jobs that differ."""
    from gpucluster.cli import _self_test as self_test

    n_failures = 0
    for name in self_test.JOBS:
        errors = []
        # Searches use a tree for 3 features, and cells for 19.
        for dtype, n_features in itertools.product(dtypes, (3, 19)):
            data = self_test.make_check_data(n_features, dtype)
            expected = self_test.compute_outputs(name, data, "cpu", "portable")
            try:
                actual = self_test.compute_outputs(name, data, device.name, "tuned")
                error = self_test.find_mismatch(actual, expected)
            except Exception as exception:  # Report it, and run the remaining jobs.
                error = " ".join(repr(exception).split())[:400]
            if error:
                errors.append(f"    {n_features} features, {dtype}: {error}")
        print(f"  {name:<20} {'DIFFERS' if errors else 'agrees'}", *errors, sep="\n", flush=True)
        n_failures += bool(errors)
    return n_failures
