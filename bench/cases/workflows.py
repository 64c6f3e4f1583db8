"""End-to-end jobs: a CSV file through the command line, and k-means on a Dask cluster."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench.benchmark import LIBRARY, Benchmark, format_shape
from bench.cases.kmeans import MAX_ITER, compare_solutions, summarize_centers
from bench.datasets import make_samples

_PANDAS_SCRIPT = """
import sys, pandas, sklearn.cluster
table = pandas.read_csv(sys.argv[1])
table["cluster"] = sklearn.cluster.KMeans(10, random_state=0).fit_predict(table)
table.to_csv(sys.argv[2], index=False)
"""


def _setup_process(*arguments):
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def make_csv_workflow(n_samples, n_features):
    def make_data():
        import duckdb

        directory = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, directory)
        X = make_samples(n_samples, n_features, dtype="float64", n_centers=10).round(5)
        connection = duckdb.connect()
        connection.register("samples", {f"x{j}": column.copy() for j, column in enumerate(X.T)})
        connection.table("samples").write_csv(str(directory / "in.csv"))
        return {"input": directory / "in.csv", "output": directory / "out.csv"}

    def setup_gpucluster(data, device):
        options = ["-k", "10", "--device", device, "-o", data["output"]]
        return _setup_process("-m", "gpucluster", "kmeans", data["input"], *options)

    def setup_pandas(data):
        return _setup_process("-c", _PANDAS_SCRIPT, data["input"], data["output"])

    def compute_inertia(result, data):
        import duckdb

        total_variance = " + ".join(f"var_pop(x{j})" for j in range(n_features))
        query = f"SELECT count(*) * ({total_variance}) FROM read_csv(?) GROUP BY cluster"
        return np.sum(duckdb.execute(query, [str(data["output"])]).fetchall())

    def compare_inertia(actual, expected):
        return bool(actual < expected * 1.001), f"inertia {expected / actual - 1:+.2%}"

    return Benchmark(
        name=f"CSV to labelled CSV in a new process, {format_shape(n_samples, n_features)}, k = 10",
        make_data=make_data,
        setup=setup_gpucluster,
        baselines={"pandas + scikit-learn": setup_pandas},
        compare=compare_inertia,
        summarize=compute_inertia,
    )


def _setup_on_dask_cluster(model, X):
    import dask.array
    from distributed import Client, wait

    client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    chunks = []
    for i, chunk in enumerate(np.array_split(X, 8)):
        future = client.scatter(chunk, workers=[sorted(client.nthreads())[i % 2]])
        chunks.append(dask.array.from_delayed(future, chunk.shape, X.dtype))
    X_distributed = dask.array.concatenate(chunks).persist()

    def fit_centers():
        with client.as_current():
            wait(model.fit(X_distributed).labels_.persist())
        return model.cluster_centers_, MAX_ITER

    return fit_centers


def make_dask_kmeans(n_samples, n_features, k):
    def make_data():
        X = make_samples(n_samples, n_features)
        return {"X": X, "init": X[:k].copy()}

    def make_model(data, device="cpu"):
        from gpucluster import KMeans

        return KMeans(k, init=data["init"], max_iter=MAX_ITER, tol=0, device=device)

    def setup_in_memory(data):
        return lambda: (make_model(data).fit(data["X"]).cluster_centers_, MAX_ITER)

    def setup_dask_ml(data):
        from dask_ml.cluster import KMeans

        model = KMeans(k, init=data["init"], max_iter=MAX_ITER, tol=0)
        return _setup_on_dask_cluster(model, data["X"])

    shape = format_shape(n_samples, n_features)
    return Benchmark(
        name=f"k-means on two Dask workers, 20 iterations, {shape}, k = {k}",
        make_data=make_data,
        setup=lambda data, device: _setup_on_dask_cluster(make_model(data, device), data["X"]),
        baselines={"dask-ml": setup_dask_ml, f"{LIBRARY} in memory": setup_in_memory},
        compare=compare_solutions,
        summarize=summarize_centers,
    )


BENCHMARKS = [make_csv_workflow(5_000_000, 8), make_dask_kmeans(10_000_000, 32, 64)]
