"""The benchmark suites. Each module defines the benchmarks of one family of methods."""

from bench.cases import (
    density,
    distances,
    gpu,
    hierarchy,
    kmeans,
    neighbors,
    others,
    sweep,
    workflows,
)

SUITES = ["cpu", "gpu", "sweep"]
_CPU_MODULES = [kmeans, distances, neighbors, density, hierarchy, others, workflows]


def get_benchmarks(suite, scale=1.0):
    if suite == "gpu":
        return gpu.make_benchmarks(scale)
    modules = [sweep] if suite == "sweep" else _CPU_MODULES
    return [benchmark for module in modules for benchmark in module.BENCHMARKS]
