"""Write the GPU statistics that need no GPU to measure, for `python -m bench.publish`."""

import os

# Triton reads this on import.
os.environ["TRITON_INTERPRET"] = "1"

import json
import tempfile
from pathlib import Path

from bench.publish import RESULTS
from tests.kernels.cuda.test_compiling import compile_variants
from tests.kernels.cuda.transfers import JOBS, N_SAMPLES, profile_job


def generate_kernel_records():
    groups = {}
    with tempfile.TemporaryDirectory() as directory:
        reports = compile_variants(Path(directory), 90)
    for report in reports:
        name = f"`{report['module'].partition('cuda.')[2]}.{report['name']}`"
        key = (name, report["constants"].get("N_FEATURES", 0), report["has_tensor_cores"])
        groups.setdefault(key, []).append(report)
    for (name, n_features, has_tensor_cores), group in sorted(groups.items()):
        yield {
            "kernel": name,
            "features": n_features or "",
            "tensor cores": "yes" * has_tensor_cores,
            "vector loads": "yes" * all(report["has_vector_loads"] for report in group),
            "registers": max(report["n_registers"] for report in group),
            "bytes spilled": max(report["spilled_bytes"] for report in group),
            "shared kB": round(max(report["shared_bytes"] for report in group) / 1024),
        }


def generate_transfer_records():
    for name in JOBS:
        profile = profile_job(name)
        yield {
            "job": name,
            "primitive calls": profile.n_primitive_calls,
            "array operations": profile.n_operations,
            "waits": len(profile.synchronizations),
            "values a row to the host": round(sum(profile.synchronizations) / N_SAMPLES, 2),
            "and back": round(profile.n_uploaded / N_SAMPLES, 2),
        }


if __name__ == "__main__":
    generators = {"traffic": generate_transfer_records(), "kernels": generate_kernel_records()}
    for name, records in generators.items():
        (RESULTS / f"cuda-{name}.json").write_text(json.dumps(list(records), indent=1) + "\n")
