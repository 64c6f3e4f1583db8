"""Command-line options from the parameters that an estimator or function declares."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any

from gpucluster._estimator.parameters import get_parameters

_ALIASES = {"n_clusters": ["-k"], "n_components": ["-k"], "random_state": ["--seed"]}


def _parse_value(text: str) -> Any:
    """Read a number, JSON, "none" or else a string. The estimator validates it."""
    for parse in (int, float, json.loads):
        with contextlib.suppress(ValueError):
            return parse(text)
    return None if text.lower() == "none" else text


def add_method_options(parser: argparse.ArgumentParser, *targets: Callable[..., Any]) -> None:
    """Options that are not given stay out of the namespace, so the target's defaults apply."""
    group = parser.add_argument_group("method parameters")
    names: list[str] = []
    for target in targets:
        for name, parameter in get_parameters(target).items():
            if not parameter.has_option or name in names:
                continue
            names.append(name)
            default = 0 if name == "random_state" else parameter.default
            details = "; ".join(filter(None, [parameter.valid_values, f"default: {default}"]))
            parsing: dict[str, Any] = {"type": _parse_value, "metavar": "X"}
            if isinstance(default, bool):
                parsing = {"action": argparse.BooleanOptionalAction}
            flags = [*_ALIASES.get(name, []), f"--{name.replace('_', '-')}"]
            help_text = f"{parameter.help} ({details})".replace("%", "%%")
            group.add_argument(
                *flags, dest=name, default=argparse.SUPPRESS, help=help_text, **parsing
            )
    parser.set_defaults(method_options=names)


def get_method_arguments(target: Callable[..., Any], options: argparse.Namespace) -> dict[str, Any]:
    """Runs are seeded so that they are repeatable, and show progress on a terminal."""
    parameters = get_parameters(target)
    passed = {
        name: getattr(options, name) for name in options.method_options if hasattr(options, name)
    }
    if unknown := [name for name in passed if name not in parameters and name != "random_state"]:
        raise ValueError(f"--{unknown[0].replace('_', '-')} does not apply to {target.__name__}.")
    arguments = {"random_state": 0, "verbose": sys.stderr.isatty()} | passed
    return {name: value for name, value in arguments.items() if name in parameters}
