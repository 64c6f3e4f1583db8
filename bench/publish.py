"""Regenerate the tables in the Markdown pages from the JSON files in bench/results.

A table goes between `<!-- NAME.json -->`, or `<!-- NAME.json VIEW -->`, and `<!-- end -->`.
"""

import json
import re
from pathlib import Path

from bench.benchmark import LIBRARY
from bench.report import compute_speedup, find_fastest_baseline, format_duration
from bench.runner import DATA_ERROR_KEY, ROOT

RESULTS = Path(__file__).parent / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md", RESULTS / "README.md"]

_MARKED_SECTION = re.compile(r"<!-- ((\S+\.json)(?: \w+)?) -->.*?<!-- end -->", re.DOTALL)
_HEADLINE_CASES = [
    "k-means, 20 iterations, 1M×32, k = 256",
    "10 nearest, 1M×3, 1M queries",
    "DBSCAN, 1M×2, eps 0.026",
    "HDBSCAN, 200k×3",
    "ward linkage, 100k×2",
    "Gaussian mixture, full, 20 steps, 200k×16, 32 components",
]
# The sweep's target is a speedup of 1, less 10% for noise, where the baseline takes over 10 ms.
_SWEEP_MIN_SPEEDUP = 0.9
_SWEEP_MIN_SECONDS = 0.01


def _round_figure(value):
    """Round to two significant digits, as repeated runs differ by up to 50%."""
    return float(f"{value:.2g}")


def _format_seconds(seconds):
    return format_duration(_round_figure(seconds)) if seconds else ""


def _format_ratio(ratio, is_bold=False):
    text = f"{_round_figure(ratio):g}×" if ratio else ""
    return f"**{text}**" if is_bold else text


def _format_speedup(record, target, on_gpu=False, time_key="seconds"):
    speedup = compute_speedup(record, on_gpu, time_key)
    return _format_ratio(speedup, is_bold=speedup and target and speedup < target)


def _format_measurement(record, implementation):
    measurements = record["contenders"]
    measurement = measurements.get(implementation) or measurements.get(DATA_ERROR_KEY, {})
    return _format_seconds(measurement.get("seconds")) or measurement.get("problem", "")


def _format_note(record, on_gpu=False):
    return {"baseline's result": find_fastest_baseline(record, on_gpu)[1].get("remark", "")}


def _format_comparison(record, target, on_gpu=False):
    """Return the cells that compare gpucluster with the fastest baseline, keyed by column."""
    implementation = f"{LIBRARY} GPU" if on_gpu else LIBRARY
    baseline_name, baseline = find_fastest_baseline(record, on_gpu)
    return {
        "job": record["name"],
        implementation: _format_measurement(record, implementation),
        "fastest baseline": baseline_name,
        "baseline time": _format_seconds(baseline.get("seconds")),
        "speedup": _format_speedup(record, target, on_gpu),
    }


def render_table(rows, machine=None):
    """Return a Markdown table of `rows`, which are dicts from column name to cell."""
    columns = list(rows[0]) if rows else []
    lines = [columns, ["---"] * len(columns), *(row.values() for row in rows)]
    escaped_lines = [" | ".join(str(cell).replace("|", "/") for cell in line) for line in lines]
    caption = f"Measured on {machine}.\n\n" if machine else ""
    return caption + "\n".join(f"| {line} |" for line in escaped_lines)


def render_headline(run):
    records = {record["name"]: record for record in run["rows"]}
    rows = [_format_comparison(records[name], target=None) for name in _HEADLINE_CASES]
    return render_table(rows, run["machine"])


def render_cpu(run):
    def format_row(record):
        cells = _format_comparison(record, record["target"])
        if in_memory_time := _format_measurement(record, f"{LIBRARY} in memory"):
            cells[LIBRARY] += f" ({in_memory_time} in memory)"
        return cells | {"target": _format_ratio(record["target"])} | _format_note(record)

    return render_table([format_row(record) for record in run["rows"]], run["machine"])


def _get_sweep_target(record):
    baseline_seconds = find_fastest_baseline(record)[1].get("seconds", 0)
    return _SWEEP_MIN_SPEEDUP if baseline_seconds > _SWEEP_MIN_SECONDS else None


def render_slowdowns(run):
    rows = [
        _format_comparison(record, _get_sweep_target(record))
        for record in run["rows"]
        if (speedup := compute_speedup(record)) and speedup < _SWEEP_MIN_SPEEDUP
    ]
    return render_table(rows, run["machine"])


def render_sweep(run, avx2_run):
    avx2_speedups = {
        record["name"]: _format_speedup(record, _get_sweep_target(record))
        for record in avx2_run["rows"]
    }
    rows = [
        {
            **_format_comparison(record, _get_sweep_target(record)),
            "AVX2": avx2_speedups.get(record["name"], ""),
            "cold": _format_speedup(record, _SWEEP_MIN_SPEEDUP, time_key="cold"),
            **_format_note(record),
        }
        for record in run["rows"]
    ]
    return render_table(rows, run["machine"])


def render_gpu(run):
    if "simulated" in run["machine"] or run.get("scale", 1) != 1:
        raise ValueError(
            "gpu.json must be from a full-scale run on a real GPU; "
            f"got machine={run['machine']!r}, scale={run.get('scale', 1)}."
        )

    def format_row(record):
        max_time = _format_seconds(record.get("target_seconds"))
        host_seconds = record["contenders"].get(f"{LIBRARY} GPU", {}).get("bookkeeping")
        return {
            **_format_comparison(record, None if max_time else record["target"], on_gpu=True),
            "target": f"{max_time} on the device" if max_time else _format_ratio(record["target"]),
            "sequential host code": _format_seconds(host_seconds),
            "input on the host": _format_measurement(record, f"{LIBRARY} GPU from host"),
            "portable": _format_measurement(record, f"{LIBRARY} GPU portable"),
            "CPU": _format_measurement(record, LIBRARY),
            "H100 roofline": _format_seconds(record.get("floor")),
            **_format_note(record, on_gpu=True),
        }

    test_summary = "".join(f"\n\nThe `gpu` tests: {line}." for line in run.get("tests", [])[-1:])
    return (
        render_table([format_row(record) for record in run["rows"]], run["machine"]) + test_summary
    )


def render_cliffs(run):
    ratios = {name: case["cost"] / case["ordinary cost"] for name, case in run["cases"].items()}
    rows = [
        {"case": name, "relative cost": _format_ratio(ratio, ratio > run["cases"][name]["limit"])}
        for name, ratio in ratios.items()
    ]
    return render_table(rows, run["machine"])


def render_limits(results):
    return render_table([{"case": name, "result": result} for name, result in results.items()])


def render_page(text, results_directory):
    """Return `text` with each marked section regenerated, if its JSON file exists."""
    results = {path.name: json.loads(path.read_text()) for path in results_directory.glob("*.json")}
    renderers = {
        "cpu.json": render_cpu,
        "cpu.json headline": render_headline,
        "gpu.json": render_gpu,
        "sweep.json": lambda run: render_sweep(run, results["sweep-avx2.json"]),
        "sweep.json slowdowns": render_slowdowns,
        "cliffs.json": render_cliffs,
        "limits.json": render_limits,
        "cuda-kernels.json": render_table,
        "cuda-traffic.json": render_table,
    }

    def render_section(match):
        marker, file_name = match.groups()
        if file_name not in results:
            return match[0]
        return f"<!-- {marker} -->\n{renderers[marker](results[file_name])}\n<!-- end -->"

    return _MARKED_SECTION.sub(render_section, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text(), RESULTS))
