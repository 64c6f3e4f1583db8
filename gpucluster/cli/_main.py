"""Parse the command line, run a subcommand, and report each error in one line."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import duckdb

import gpucluster
from gpucluster.cli import _check, _classify, _cluster, _demo, _segment


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="gpucluster",
        description="Exact clustering and distance classifiers for NVIDIA GPUs and CPUs.",
    )
    parser.add_argument("--version", action="version", version=gpucluster.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (_cluster, _classify, _segment, _demo, _check):
        module.add_commands(subparsers)
    options = parser.parse_args(arguments)
    # Raise KeyboardInterrupt on SIGTERM too, so that temporary files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", str(message))
            return int(options.run(options) or 0)
    except (
        KeyboardInterrupt,
        duckdb.Error,
        ValueError,
        TypeError,
        RuntimeError,
        MemoryError,
        OSError,
    ) as error:
        cause = error.__cause__ or error.__context__
        if isinstance(error, KeyboardInterrupt) or isinstance(cause, KeyboardInterrupt):
            print("gpucluster: interrupted; no file was changed", file=sys.stderr)
            return 130
        _print_message("error", str(error) or repr(error))
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_message(level: str, message: str) -> None:
    """Print the first line only: DuckDB appends advice about options that the user cannot set."""
    print(f"gpucluster: {level}: {message.splitlines()[0]}", file=sys.stderr)
