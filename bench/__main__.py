"""Time gpucluster and the installed baselines on the CPU and the GPU, and compare their results."""

import argparse
import json
import math
import os
import re
import time
from pathlib import Path

from bench.cases import SUITES, get_benchmarks
from bench.report import describe_machine, draw_chart, format_record, write_json
from bench.runner import compile_benchmarks, run_benchmark, run_gpu_tests
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.threads import get_thread_count

# Restricts each library to AVX2. Intel's oneDAL has no such variable, and still uses AVX-512.
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "FAISS_SIMD_LEVEL": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex that selects benchmarks")
    parser.add_argument("--suite", choices=SUITES, default="cpu")
    parser.add_argument("--scale", type=float, default=1, help="fraction of samples (gpu suite)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(get_thread_count(), 12),
        help="number of processes that test and compile",
    )
    parser.add_argument(
        "--implementations", "--contenders", default="", help="regex that selects implementations"
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds per implementation")
    parser.add_argument(
        "--total-timeout", "--within", type=float, default=math.inf, help="seconds for the run"
    )
    parser.add_argument("--json", type=Path, help="merge the results into this file")
    parser.add_argument("--chart", type=Path, help="plot the speedups in this image file")
    parser.add_argument("--with-tests", action="store_true", help="first run the tests marked gpu")
    parser.add_argument("--avx2", action="store_true", help="restrict the libraries to AVX2")
    return parser


def main(arguments=None):
    parser = make_parser()
    options = parser.parse_args(arguments)
    os.environ.update(AVX2_ENVIRONMENT if options.avx2 else {})
    total_deadline = time.monotonic() + options.total_timeout
    has_gpu = get_cuda_error() is None
    if options.suite == "gpu" and not has_gpu:
        parser.error(f"--suite gpu requires a GPU: {get_cuda_error()}")
    if not 0 < options.scale <= 1 or (options.scale != 1 and options.suite != "gpu"):
        parser.error(f"--scale must be in (0, 1] and requires --suite gpu; got {options.scale:g}")

    machine = describe_machine(has_gpu, options.avx2)
    print(machine + ("" if has_gpu else f"; no GPU ({get_cuda_error()})"))
    run = {"machine": machine, "scale": options.scale, "rows": []}
    if options.json and options.json.exists():
        run = json.loads(options.json.read_text())
        if (run["machine"], run.get("scale", 1)) != (machine, options.scale):
            parser.error(f"--json {options.json} has results from another machine or --scale")
    records = {record["name"]: record for record in run["rows"]}
    benchmarks = get_benchmarks(options.suite, options.scale)
    selected = {
        i: case for i, case in enumerate(benchmarks) if re.search(options.pattern, case.name)
    }

    if options.with_tests:
        run["tests"] = run_gpu_tests(min(options.total_timeout / 3, 86_400), options.jobs)
        print(*run["tests"], sep="\n", flush=True)
        write_json(run, options.json)
    if options.suite == "gpu":
        start = time.monotonic()
        errors = compile_benchmarks(selected, options, start + (total_deadline - start) / 4)
        print(f"compiled in {time.monotonic() - start:.0f} s", *errors, sep="\n  ", flush=True)
    workers = {}
    try:
        for n_completed, (index, benchmark) in enumerate(selected.items()):
            # Divide the remaining time equally, so that a slow benchmark cannot starve the rest.
            now = time.monotonic()
            deadline = now + (total_deadline - now) / (len(selected) - n_completed)
            for record in run_benchmark(index, benchmark, options, has_gpu, workers, deadline):
                records[benchmark.name] = record
                run["rows"] = [records[case.name] for case in benchmarks if case.name in records]
                write_json(run, options.json)
            print(*format_record(records[benchmark.name]), sep="\n", flush=True)
    finally:
        for worker in workers.values():
            worker.stop()
    if options.chart:
        draw_chart(run, options.chart)


if __name__ == "__main__":
    main()
