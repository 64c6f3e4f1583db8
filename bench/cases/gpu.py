"""The GPU suite. It has no CPU baselines."""

from dataclasses import replace

from bench.cases.density import make_dbscan, make_hdbscan
from bench.cases.hierarchy import make_linkage
from bench.cases.kmeans import make_lloyd
from bench.cases.neighbors import make_knn
from bench.cases.others import make_mixture

_MIN_SAMPLES = 512


def make_benchmarks(scale=1.0):
    """Return the suite, with each case's number of samples multiplied by `scale`."""

    def scale_count(n_samples):
        return max(round(n_samples * scale), _MIN_SAMPLES)

    def make_scaled_lloyd(n_samples, n_features, k, **options):
        n_samples = scale_count(n_samples)
        return make_lloyd(n_samples, n_features, min(k, n_samples // 8), **options)

    def make_scaled_dbscan(n_samples, n_features, eps):
        # Keep the number of neighbors constant at every scale.
        eps *= (n_samples / scale_count(n_samples)) ** (1 / n_features)
        return make_dbscan(scale_count(n_samples), n_features, float(f"{eps:.3g}"))

    benchmarks = [
        make_scaled_lloyd(10_000_000, 128, 1024),
        make_scaled_lloyd(1_000_000, 128, 4096),
        make_scaled_lloyd(100_000_000, 3, 64),
        make_scaled_lloyd(1_000_000, 768, 1024),
        make_scaled_lloyd(1_000_000, 768, 1024, dtype="float16"),
        make_scaled_lloyd(1_000_000, 768, 1024, dtype="float16", kind="uniform", target=1),
        make_knn(scale_count(1_000_000), 128, scale_count(100_000)),
        make_knn(scale_count(10_000_000), 3, scale_count(10_000_000), k=30),
        make_scaled_dbscan(10_000_000, 2, 0.0082),
        # flashlib has a grid index for two features only; for three it compares all pairs.
        replace(make_scaled_dbscan(37_000_000, 3, 0.05), target_seconds=0.15, gpu_baselines={}),
        replace(make_hdbscan(scale_count(1_000_000), 8), target_seconds=0.5),
        replace(make_linkage("single", scale_count(37_000_000), 3), target_seconds=0.5),
        replace(make_linkage("ward", scale_count(1_000_000), 32), target_seconds=5),
        make_mixture(scale_count(10_000_000), 16, 32, target=5),
    ]
    return [replace(benchmark, baselines={}) for benchmark in benchmarks]
