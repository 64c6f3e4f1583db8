import json
import re
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from gpucluster._kernels import cpu
from gpucluster.cli import _self_test as self_test
from gpucluster.cli._cluster import COMMANDS
from gpucluster.cli._main import main
from tests.support.processes import ROOT, run_python


def test_demo(capsys):
    assert main(["demo", "-k", "3", "--device", "cpu"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (lines["device"], lines["kernels"]) == ("cpu", "cpu")
    assert lines["result"].startswith("3 clusters")


@pytest.mark.gpu
def test_demo_on_gpu(capsys):
    outputs = []
    for options in ([], ["--device", "cpu"]):
        assert main(["demo", "-k", "8", "--samples", "2000", *options]) == 0
        outputs.append(
            dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
        )
    assert (outputs[0]["device"], outputs[0]["kernels"]) == ("cuda:0", "cuda")
    assert outputs[0]["result"] == outputs[1]["result"]


def test_check(capsys):
    assert main(["check"]) == 0
    assert "Every job agrees" in capsys.readouterr().out


def test_check_detects_incorrect_kernel(capsys, monkeypatch):
    find_k_nearest = cpu.find_k_nearest
    monkeypatch.setattr(
        cpu,
        "find_k_nearest",
        lambda *args: tuple(array[:, ::-1] for array in find_k_nearest(*args)),
    )
    monkeypatch.setattr(self_test, "JOBS", {"neighbors": self_test.JOBS["nearest neighbors"]})
    assert main(["check", "--quick"]) == 1
    assert "3 features, float32: output 0 differs" in capsys.readouterr().out


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Change to a directory with a table of customers in three well-separated groups."""
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    groups = np.arange(150) % 3
    table = pd.DataFrame({"id": range(150), "tier": np.array(["low", "mid", "top"])[groups]})
    table["age"] = (25 + 20 * groups + generator.normal(size=150)).round(1)
    table["spend"] = (1000 + 4000 * (groups == 1) + generator.normal(size=150) * 100).round(2)
    table.to_csv("customers.csv", index=False)
    table[["spend", "id", "age"]][:30].to_csv("new.csv", index=False)
    return tmp_path


def run_command(command, capsys):
    """Return the command's standard output, parsed if it is JSON."""
    assert main(command.split()) == 0, capsys.readouterr().err
    stdout = capsys.readouterr().out
    return json.loads(stdout) if "--json" in command else stdout


def test_documented_output_is_current(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/command-line.md").read_text()
    monkeypatch.chdir(tmp_path)
    subprocess.run(["sh", "-ec", re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]], check=True)
    examples = re.findall(r"```console\n\$ gpucluster (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(examples) == page.count("```console") >= 2
    for command, expected in examples:
        assert run_command(command, capsys) == (
            json.loads(expected) if "--json" in command else expected
        )


def test_runs_without_docstrings(directory):
    code = """
        import sys
        from gpucluster.cli._main import main
        main(["kmeans", sys.argv[1], "-k", "3"])
        main(["--help"])
    """
    stdout = run_python(code, directory / "customers.csv", PYTHONOPTIMIZE="2")
    assert re.search(r"method +KMeans.*Exact clustering.*kmeans +K-means", stdout, re.DOTALL)


def test_fit_save_and_predict(directory, capsys):
    stdout = run_command(
        "kmeans customers.csv -k 3 --scale -o out.csv --plot out.png --save model.npz", capsys
    )
    assert re.search(r"columns +age, spend\nnot used +id \(an identifier\), tier \(text\)", stdout)
    assert re.search(r"device +(cpu|cuda)", stdout)
    assert re.search(r"\d +50 +4[45]\.\d+ +(49|50)\d\d", stdout)
    summary = run_command("predict model.npz new.csv -o labeled.csv --json", capsys)
    assert [record["size"] for record in summary["clusters"]] == [10, 10, 10]
    assert pd.read_csv("labeled.csv")["cluster"].equals(pd.read_csv("out.csv")["cluster"][:30])
    assert Image.open("out.png").size == (1040, 780)


@pytest.mark.parametrize("method", [name for name in COMMANDS if name != "choose-k"])
def test_each_method_recovers_groups(directory, capsys, method):
    arguments = {
        "leader": "",
        "maxmin": "",
        "dbscan": "",
        "hdbscan": "",
        "optics": "--min-samples 30 --xi 0.3",
    }
    summary = run_command(
        f"{method} customers.csv --scale {arguments.get(method, '-k 3')} --json --plot out.svg "
        "--save model",
        capsys,
    )
    assert [record["size"] for record in summary["clusters"]] == [50, 50, 50]
    assert (main(["predict", "model", "new.csv"]) == 0) == hasattr(COMMANDS[method][0], "predict")
    with pytest.raises(SystemExit):
        main([method, "--help"])
    assert "--device" in capsys.readouterr().out


@pytest.mark.parametrize("columns", ["--columns lat,lon", "--columns lon,lat", ""])
def test_geo_metric_finds_coordinate_columns(directory, capsys, columns):
    offsets = np.random.default_rng(0).normal(size=(60, 2)) * 2e-4
    X = offsets + np.repeat([[57.7, 11.9], [57.71, 11.9]], 30, axis=0)
    pd.DataFrame({"speed": 1.5, "lon": X[:, 1], "lat": X[:, 0]}).to_parquet("trips.parquet")
    summary = run_command(
        f"dbscan trips.parquet {columns} --metric geo --eps 200 --min-samples 10 -o out.parquet "
        "--json",
        capsys,
    )
    assert summary["clusters"][1]["centre"] == pytest.approx({"lat": 57.71, "lon": 11.9}, abs=2e-4)
    assert pd.read_parquet("out.parquet")["cluster"].tolist() == [0] * 30 + [1] * 30


@pytest.mark.parametrize("method", ["knn", "centroid", "mean-distance", "prototype"])
def test_classify(directory, capsys, method):
    command = (
        f"classify customers.csv new.csv --target tier --method {method} --scale -o a.csv --save "
        "m.npz --plot a.png"
    )
    assert run_command(command + " --json", capsys)["held_out_accuracy"] == 1
    run_command("predict m.npz new.csv -o b.csv", capsys)
    assert pd.read_csv("a.csv")["predicted"].tolist() == ["low", "mid", "top"] * 10
    assert (directory / "a.csv").read_text() == (directory / "b.csv").read_text()


def test_choose_k(directory, capsys):
    summary = run_command("choose-k customers.csv -k 2-4,6 --scale --json --plot k.png", capsys)
    assert summary["best_k"] == 3
    assert [record["k"] for record in summary["scores"]] == [2, 3, 4, 6]


@pytest.mark.parametrize("option", ["--colors", "--colours"])
def test_segment(directory, capsys, option):
    Image.fromarray(load_sample_image("flower.jpg")[::4, ::4]).convert("RGBA").save("in.png")
    summary = run_command(f"segment in.png {option} 5 -o out.png --plot plot.png --json", capsys)
    assert [record["colour"] for record in summary["colours"]] == [0, 1, 2, 3, 4]
    assert len(Image.open("out.png").getcolors()) == 5
    assert Image.open("out.png").mode == "RGBA"
    summary = run_command(
        "segment in.png --n-segments 40 -o out.npy --plot plot.png --json", capsys
    )
    assert 25 < summary["segments"] == np.load("out.npy").max() + 1 <= 45


@pytest.mark.parametrize(
    "output", ["customers.csv", "./sub/../customers.csv", "link.csv", "hard.csv"]
)
def test_input_is_never_overwritten(directory, capsys, output):
    (directory / "sub").mkdir()
    (directory / "link.csv").symlink_to("customers.csv")
    (directory / "hard.csv").hardlink_to("customers.csv")
    assert main(["kmeans", "customers.csv", "-o", output]) == 1
    assert "would overwrite customers.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "exit_status"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 1),
        ("models.save_model = lambda *_: signal.raise_signal(signal.SIGINT)", 130),
        ("models.save_model = lambda *_: signal.raise_signal(signal.SIGTERM)", 130),
    ],
    ids=["full disk", "SIGINT", "SIGTERM"],
)
def test_failure_leaves_existing_files_intact(directory, fault, exit_status):
    (directory / "out.csv").write_text("original")
    code = f"""
        import contextlib, io, os, resource, signal, sys
        from gpucluster.cli import _main as main, _models as models
        os.chdir(sys.argv[1])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {fault}
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            status = main.main("kmeans customers.csv -o out.csv --save m.npz".split())
        print(status, stderr.getvalue().count("\\n"))
    """
    assert run_python(code, directory) == f"{exit_status} 1"
    assert (directory / "out.csv").read_text() == "original"
    assert sorted(path.name for path in directory.iterdir()) == [
        "customers.csv",
        "new.csv",
        "out.csv",
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo -k 0", "gpucluster: error: n_clusters must be an integer"),
        ("demo --samples 0", "--samples must be an integer >= 1; got 0."),
        ("kmeans missing.csv", "missing.csv is not a file"),
        ("kmeans customers.csv --columns age,height", "no column named 'height'"),
        ("kmeans customers.csv -k 999", "n_samples=150 should be >= n_clusters=999"),
        ("kmeans customers.csv -o missing/out.csv", "missing does not exist"),
        ("dbscan customers.csv --metric geo", "requires --columns"),
        ("predict new.csv customers.csv", "is damaged, or is not a gpucluster model"),
        (
            "classify customers.csv --target tier --method centroid --n-neighbors 3",
            "does not apply",
        ),
        ("segment customers.csv", "cannot identify image file"),
    ],
)
def test_each_error_is_one_line(directory, capsys, command, message):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
