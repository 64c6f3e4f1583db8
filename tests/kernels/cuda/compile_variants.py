"""Compile recorded kernel variants without a GPU, and launch each through a mock of CuPy.

This runs in a separate process, because a process that interprets Triton cannot also compile.
"""

import importlib
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton

from gpucluster._kernels.cuda import launcher
from tests.support.interpreter import build_arguments

MAX_SHARED_KILOBYTES = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}


class MockFunction:
    """Validates a launch against the compiled entry point, as the driver would."""

    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, cubin_path, name, capability):
        self.cubin_path = cubin_path
        self.name = name
        self.capability = capability
        self.ptx = cubin_path.with_suffix(".ptx").read_text()
        assert cubin_path.read_bytes()[:4] == b"\x7fELF"
        cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([cuobjdump, "-res-usage", cubin_path], text=True)
        self.num_regs = int(re.search(r"REG:(\d+)", usage)[1])
        self.local_size_bytes = int(re.search(r"STACK:(\d+)", usage)[1])

    def __call__(self, grid, block, arguments, shared_mem):
        parameters = re.search(rf"\.entry {self.name}\((.*?)\)", self.ptx, re.DOTALL)[1]
        expected_types = re.findall(r"\.param \.([a-z]\d+)", parameters)
        actual_types = ["f64" if isinstance(value, np.float64) else "u64" for value in arguments]
        assert actual_types == expected_types, (self.name, actual_types, expected_types)
        assert all(isinstance(value, np.ndarray) or value.itemsize == 8 for value in arguments)
        assert block == (int(re.search(r"\.reqntid (\d+)", self.ptx)[1]),)
        assert shared_mem <= self.max_dynamic_shared_size_bytes, self.name
        assert shared_mem <= 1024 * MAX_SHARED_KILOBYTES[self.capability], (self.name, shared_mem)
        metadata = json.loads(self.cubin_path.with_suffix(".json").read_text())
        assert not metadata["global_scratch_size"] and not metadata["profile_scratch_size"]
        self.shared_bytes = shared_mem


def make_mock_cupy(capability, loaded_functions):
    def load_module(*, path):
        def get_function(name):
            loaded_functions.append(MockFunction(Path(path), name, capability))
            return loaded_functions[-1]

        return SimpleNamespace(get_function=get_function)

    device = SimpleNamespace(compute_capability=str(capability))
    runtime = SimpleNamespace(getDevice=lambda: capability, driverGetVersion=lambda: 13000)
    cuda = SimpleNamespace(runtime=runtime, Device=lambda: device)
    return SimpleNamespace(RawModule=load_module, cuda=cuda)


def inspect_function(function):
    return {
        "has_tensor_cores": "wgmma.mma_async" in function.ptx or "mma.sync" in function.ptx,
        "has_vector_loads": bool(re.search(r"ld\.global\S*\.v[24]|cp\.async\.cg", function.ptx)),
        "has_float64_fma": "fma.rn.f64" in function.ptx,
        "shared_bytes": function.shared_bytes,
        "n_registers": function.num_regs,
        "spilled_bytes": function.local_size_bytes,
    }


def main():
    """Print a JSON report for each record in the pickle file argv[1], for capability argv[2]."""
    loaded_functions = []
    reports = []
    sys.modules["cupy"] = make_mock_cupy(int(sys.argv[2]), loaded_functions)
    pointers = {name: np.zeros(4, dtype) for dtype, name in launcher._POINTER_TYPES.items()}
    example_values = pointers | {"i64": 1, "fp64": 1.0}
    for record in pickle.loads(Path(sys.argv[1]).read_bytes()):
        kernel = getattr(importlib.import_module(record["module"]), record["name"])
        variant = record.pop("variant")._replace(kernel=kernel)
        launcher.launch(
            kernel,
            1,
            variant.num_warps,
            variant.num_stages,
            **build_arguments(variant, example_values.get),
        )
        reports.append(record | inspect_function(loaded_functions[-1]))
    print(json.dumps(reports))
