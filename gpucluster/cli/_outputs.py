"""A command's outputs: files that are replaced atomically, a progress bar, and the summary."""

import argparse
import importlib.util
import json
import threading
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpucluster.storage._files import replace_atomically

_FIGURE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MAX_PRINTED_ROWS = 30


def _parse_path(suffixes: Collection[str], text: str) -> Path:
    if Path(text).suffix.lower() not in suffixes:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {' '.join(suffixes)}")
    return Path(text)


def add_output_options(
    parser: argparse.ArgumentParser,
    suffixes: Collection[str],
    output_help: str,
    *,
    can_save: bool = False,
) -> None:
    group = parser.add_argument_group("output options")
    group.add_argument(
        "-o", "--output", type=partial(_parse_path, suffixes), metavar="FILE", help=output_help
    )
    group.add_argument(
        "--plot", type=partial(_parse_path, _FIGURE_SUFFIXES), metavar="FILE", help="write a figure"
    )
    if can_save:
        group.add_argument("--save", type=Path, metavar="FILE", help="save the model for `predict`")
    group.add_argument("--json", action="store_true", help="print the summary as JSON")


@contextmanager
def stage_outputs(options: argparse.Namespace, *inputs: Path | None) -> Iterator[dict[str, Path]]:
    """Yield a temporary path for each output option that is set. Commit them all on success."""
    outputs = {
        name: path for name in ("output", "plot", "save") if (path := getattr(options, name, None))
    }
    used_paths = [path for path in inputs if path is not None]
    for path in used_paths:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file.")
    for name, path in outputs.items():
        for other in used_paths:
            is_linked = path.exists() and other.exists() and path.samefile(other)
            if is_linked or path.resolve() == other.resolve():
                raise ValueError(f"--{name} {path} would overwrite {other}. Choose another path.")
        used_paths.append(path)
    if "plot" in outputs and importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("--plot requires Matplotlib. Install gpucluster's 'plot' extra.")
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(replace_atomically(path)) for name, path in outputs.items()
        }


@contextmanager
def write_figure(
    path: Path, figsize: tuple[float, float] = (8, 6), **subplot_options: Any
) -> Iterator[Any]:
    """Yield the axes of a new figure, then save the figure to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=figsize, layout="constrained")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield figure.subplots(**subplot_options)
        figure.savefig(path, dpi=130)


@contextmanager
def show_progress(n_steps: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that starts the next step. The bar appears on a terminal after 1 second."""
    template = "{desc:<11}{bar:20} step {n} of {total} [{elapsed}]"
    bar = tqdm(total=n_steps, bar_format=template, disable=None, leave=False, delay=1, miniters=0)
    finished = threading.Event()

    def refresh_bar() -> None:
        while not finished.wait(0.5):
            bar.update(0)

    def start_step(name: str) -> None:
        bar.set_description_str(name, refresh=False)
        bar.update()

    threading.Thread(target=refresh_bar, daemon=True).start()
    try:
        yield start_step
    finally:
        finished.set()
        bar.close()


def print_report(
    options: argparse.Namespace,
    summary: dict[str, Any],
    records: list[dict[str, Any]],
    records_key: str,
) -> None:
    """Print `summary` and a table of `records`, or one JSON object that holds both."""
    if options.json:
        print(json.dumps(summary | {records_key: records}, allow_nan=False))
        return
    for name, value in summary.items():
        if value not in (None, [], {}):
            print(f"{name.replace('_', ' '):<14}{_format_value(value)}")
    if records:
        _print_table(records)


def _print_table(records: list[dict[str, Any]]) -> None:
    """Print right-aligned columns. A nested dictionary is flattened to its first 8 items."""
    rows = [
        [
            item
            for name, value in record.items()
            for item in (list(value.items())[:8] if isinstance(value, dict) else [(name, value)])
        ]
        for record in records[:_MAX_PRINTED_ROWS]
    ]
    header = [_format_value(name) for name, _ in rows[0]]
    lines = [header, *([_format_value(value) for _, value in row] for row in rows)]
    widths = [max(map(_compute_display_width, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        cells = zip(line, widths, strict=True)
        print(
            "  ".join(" " * (width - _compute_display_width(text)) + text for text, width in cells)
        )
    if len(records) > _MAX_PRINTED_ROWS:
        print(f"... and {len(records) - _MAX_PRINTED_ROWS:,} more; --json lists them all")


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name} ({reason})" for name, reason in value.items()]
    if isinstance(value, list):
        suffix = f", ... ({len(value):,} in total)" if len(value) > 20 else ""
        return ", ".join(map(_format_value, value[:20])) + suffix
    if isinstance(value, float):
        return f"{value:,.2f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    # Control characters from an input file must not reach the terminal.
    return "".join(character if character.isprintable() else " " for character in str(value))


def _compute_display_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
