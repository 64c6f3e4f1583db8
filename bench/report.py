"""Results as JSON, as text and as a chart.

A run's "rows" has one record per benchmark. A record's "contenders" maps each implementation's name
to its measurement: either "seconds", "cold", "on_gpu", "agrees" and a note in "remark", or an error
message in "problem". These keys are the file format of `--json`.
"""

import json
import platform
import re
from pathlib import Path

from bench.benchmark import LIBRARY
from gpucluster._arrays.threads import get_thread_count


def describe_machine(has_gpu=False, is_avx2_only=False):
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    fields = [model[1] if model else platform.machine(), f"{get_thread_count()} threads"]
    fields += ["held to AVX2"] if is_avx2_only else ["AVX-512"] * ("avx512f" in cpuinfo)
    if has_gpu:
        from cupy.cuda import runtime

        fields.append(runtime.getDeviceProperties(0)["name"].decode())
    return ", ".join(fields)


def write_json(results, path):
    if path is not None:
        path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


def format_duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def find_fastest_baseline(record, on_gpu=False, time_key="seconds"):
    """Return the baseline's name and measurement, or `("", {})` if none was timed."""
    baselines = [
        (name, measurement)
        for name, measurement in record["contenders"].items()
        if measurement.get("on_gpu") == on_gpu and not name.startswith(LIBRARY)
    ]
    return min(baselines, key=lambda item: item[1][time_key], default=("", {}))


def compute_speedup(record, on_gpu=False, time_key="seconds"):
    """`time_key` is "seconds" for the warm time, or "cold" for the first call in a new process."""
    measurement = record["contenders"].get(f"{LIBRARY} GPU" if on_gpu else LIBRARY, {})
    _, baseline = find_fastest_baseline(record, on_gpu, time_key)
    is_timed = time_key in baseline and time_key in measurement
    return baseline[time_key] / measurement[time_key] if is_timed else None


def format_record(record):
    """Yield a line per implementation, with its time relative to gpucluster's on the CPU."""
    yield record["name"]
    cpu_seconds = record["contenders"].get(LIBRARY, {}).get("seconds")
    for name, measurement in record["contenders"].items():
        if "problem" in measurement:
            yield f"  {name:<26}{measurement['problem']}"
            continue
        warm = format_duration(measurement["seconds"])
        cold = format_duration(measurement["cold"])
        ratio = f"{measurement['seconds'] / cpu_seconds:.2f}×" if cpu_seconds else ""
        status = {True: "agrees: ", False: "DISAGREES: ", None: ""}[measurement.get("agrees")]
        yield f"  {name:<26}{warm:>9}{ratio:>9}  cold {cold:>7}  {status}{measurement['remark']}"
    for device in ("CPU", "GPU"):
        if (speedup := compute_speedup(record, on_gpu=device == "GPU")) is not None:
            is_below_target = speedup < (record["target"] or 0)
            warning = f", MISSES its target of {record['target']}×" if is_below_target else ""
            yield f"  => {speedup:.2f}× the fastest {device} baseline{warning}"
    if record.get("floor"):
        yield f"  => H100 roofline of the unpruned algorithm: {format_duration(record['floor'])}"


def draw_chart(run, path):
    from matplotlib.figure import Figure

    bars = {
        record["name"] + (" (GPU)" if on_gpu else ""): speedup
        for record in run["rows"]
        for on_gpu in (False, True)
        if (speedup := compute_speedup(record, on_gpu)) is not None
    }
    speedups = bars.values()
    figure = Figure(figsize=(10, 1.4 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
    container = axes.barh(list(bars), [speedup - 1 for speedup in speedups], left=1, color=colors)
    axes.bar_label(container, [f"{speedup:.1f}×" for speedup in speedups], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="speedup over the fastest baseline")
    axes.set_xlim(0.7 * min([1, *speedups]), 1.6 * max([1, *speedups]))
    axes.invert_yaxis()
    figure.suptitle(run["machine"], fontsize=10)
    figure.savefig(path, dpi=120)
