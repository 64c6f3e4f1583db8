"""The benchmark runner, and the pages generated from its results."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import bench.__main__
from bench import publish, runner, tiles
from bench.benchmark import LIBRARY
from bench.cases import get_benchmarks
from bench.worker import Request

GPU_VARIANT = f"{LIBRARY} GPU"


@pytest.fixture
def run_mock_suite(monkeypatch, tmp_path):
    """Run the GPU suite with mock workers, on a clock that each timed request advances."""
    state = SimpleNamespace(now=0.0, requests=[])
    path = tmp_path / "gpu.json"
    benchmarks = get_benchmarks("gpu")
    for benchmark in benchmarks:
        benchmark.make_data = dict
    monkeypatch.setattr(bench.__main__, "get_benchmarks", lambda *_: benchmarks)
    monkeypatch.setattr(bench.__main__, "get_cuda_error", lambda: None)
    monkeypatch.setattr(bench.__main__, "describe_machine", lambda *_: "a mock")
    monkeypatch.setattr(bench.__main__, "run_gpu_tests", lambda *_: ["1 failed, 2 passed"])
    for module in (bench.__main__, runner):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: state.now))

    def run_suite(request_seconds):
        def run_request(worker, request, timeout):
            state.requests.append(request)
            if request.data_path is None:
                return {}
            if request.implementation == "flash-kmeans":  # Earlier results are already on disk.
                assert "flashlib" in json.loads(path.read_text())["rows"][-1]["contenders"]
            state.now += min(request_seconds, max(timeout, 0))
            if request_seconds > timeout:
                return {"problem": f"timed out after {timeout:.0f} s"}
            if (
                request.implementation != GPU_VARIANT
                or "DBSCAN" in benchmarks[request.case_index].name
            ):
                return {"problem": "FAILED: MemoryError"}
            return {"seconds": 2.04, "cold": 3.0, "bookkeeping": 1.5, "summary": [1.0]}

        monkeypatch.setattr(runner.Worker, "run_request", run_request)
        bench.__main__.main(["--suite=gpu", "--with-tests", "--within=420", f"--json={path}"])
        return json.loads(path.read_text())["rows"], state

    return run_suite


def test_gpu_suite_compiles_first_and_continues_after_failure(run_mock_suite, tmp_path):
    records, state = run_mock_suite(request_seconds=1)
    is_timed = [request.data_path is not None for request in state.requests]
    assert is_timed == sorted(is_timed) and not is_timed[len(records)]
    assert [record["name"] for record in records] == [case.name for case in get_benchmarks("gpu")]
    page = publish.render_page("<!-- gpu.json --><!-- end -->", tmp_path)
    assert "| DBSCAN, 37M×3, eps 0.05 | FAILED: MemoryError |" in page
    assert "| ward linkage, 1M×32 | 2 s |  |  |  | 5 s on the device | 1.5 s |" in page
    assert "1 failed, 2 passed" in page


def test_total_timeout_is_divided_equally(run_mock_suite):
    records, state = run_mock_suite(request_seconds=10_000)
    assert state.now <= 420.001
    errors = {record["contenders"][GPU_VARIANT]["problem"] for record in records}
    assert errors == {f"timed out after {420 / len(records):.0f} s"}


def test_worker_restarts_after_timeout():
    worker = runner.Worker()
    request = Request("gpu", 1e-6, 2, LIBRARY, None)
    slow_request = request._replace(scale=1, case_index=len(get_benchmarks("gpu")) - 2)
    try:
        assert worker.run_request(slow_request, 1) == {"problem": "timed out after 1 s"}
        response = worker.run_request(request._replace(implementation="cuML"), 60)
        assert response == {"problem": "missing module cuml"}
        assert worker.run_request(request, 60) == {}
    finally:
        worker.stop()


@pytest.mark.gpu
def test_gpu_suite_at_small_scale(tmp_path):
    path = tmp_path / "gpu.json"
    command = [sys.executable, "-m", "bench", "DBSCAN.*×2", "--suite=gpu", "--scale=1e-6"]
    options = ["--jobs=1", f"--implementations=^{LIBRARY}( GPU)?$", f"--json={path}"]
    subprocess.run([*command, *options], cwd=runner.ROOT, check=True)
    (record,) = json.loads(path.read_text())["rows"]
    assert record["contenders"][LIBRARY]["agrees"]
    assert record["contenders"][GPU_VARIANT]["seconds"] > 0


@pytest.mark.parametrize("run", [{"machine": "simulated h100"}, {"machine": "H100", "scale": 0.5}])
def test_publish_rejects_simulated_or_scaled_gpu_run(run):
    with pytest.raises(ValueError, match="full-scale run on a real GPU"):
        publish.render_gpu(run | {"rows": []})


@pytest.mark.parametrize("suite", ["cpu", "sweep"])
def test_results_cover_every_benchmark(suite):
    records = json.loads((publish.RESULTS / f"{suite}.json").read_text())["rows"]
    assert [record["name"] for record in records] == [case.name for case in get_benchmarks(suite)]


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: str(page.relative_to(runner.ROOT)))
def test_generated_page_is_up_to_date(page):
    text = page.read_text()
    assert re.search(r"\.json.* -->\n(.*\n)+<!-- end -->", text), f"{page} has no generated table"
    assert publish.render_page(text, publish.RESULTS) == text, "Run `python -m bench.publish`."


def test_tile_sweep_covers_the_table():
    pytest.importorskip("triton")
    from gpucluster._kernels.cuda.tile_sizes import TILE_SIZES

    assert set(tiles.JOBS) == set(TILE_SIZES)


@pytest.mark.gpu
def test_tile_sweep_at_small_scale():
    command = [sys.executable, "-m", "bench.tiles", "few features", "--scale=1e-4", "--jobs=1"]
    options = ["--rounds=1", "--repeats=1"]
    output = subprocess.check_output([*command, *options], cwd=runner.ROOT, text=True)
    assert "assign, few features: (" in output
