"""Parameters are declared once, as `Annotated[type, constraints..., help]`.

Validation, the docstring's "Parameters" section and the command line's options come from that. A
value is valid if any constraint accepts it, or if it is None and the type allows None.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, dataclass_transform, get_args, get_origin

import numpy as np

from gpucluster._arrays.constraints import Choice, Integer, Predicate, Real
from gpucluster._arrays.devices import Device
from gpucluster._distance.registry import METRIC_NAMES

# In an annotation, marks a parameter that has no command-line option.
PYTHON_ONLY = object()
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState)


class Parameter(NamedTuple):
    name: str
    default: Any
    constraints: tuple[Predicate, ...]
    help: str
    has_option: bool

    @property
    def valid_values(self) -> str:
        return " or ".join(constraint.description for constraint in self.constraints)

    def validate(self, value: Any) -> Any:
        """Return `value`, with a number as a built-in type, or raise `ValueError`."""
        if value is self.default or not self.constraints:
            return value
        for constraint in self.constraints:
            if constraint.accepts(value):
                return constraint.convert(value)
        raise ValueError(f"{self.name} must be {self.valid_values}; got {value!r}.")


def get_parameters(target: Any) -> dict[str, Parameter]:
    """Return the parameters of an estimator, its class or a public function."""
    return target._parameters  # type: ignore[no-any-return]


def collect_parameters(target: Any, function: Callable[..., Any]) -> None:
    """Move the declarations in `function`'s signature to `target`, and into its docstring."""
    target._parameters = {}
    annotations = dict(function.__annotations__)
    lines = ["Parameters", "----------"]
    for name, declared in inspect.signature(function).parameters.items():
        if get_origin(declared.annotation) is not Annotated:
            continue
        annotations[name], *items = get_args(declared.annotation)
        constraints = [item for item in items if isinstance(item, Predicate)]
        if constraints and type(None) in get_args(annotations[name]):
            constraints.append(Choice(None))
        has_default = declared.default is not declared.empty
        has_option = has_default and PYTHON_ONLY not in items
        parameter = Parameter(name, declared.default, tuple(constraints), items[-1], has_option)
        target._parameters[name] = parameter
        heading = [parameter.valid_values, f"default={parameter.default!r}" * has_default]
        lines.append(f"{name} : {', '.join(filter(None, heading))}".removesuffix(" : "))
        lines.append(textwrap.indent(textwrap.fill(parameter.help, 88), "    "))
    function.__annotations__ = annotations
    if target.__doc__:  # None under python -OO
        summary, *sections = re.split(r"\n\n(?=\w+\n---)", inspect.cleandoc(target.__doc__))
        target.__doc__ = "\n\n".join([summary, "\n".join(lines), *sections])


@dataclass_transform(eq_default=False)
def define_estimator[Class: type](cls: Class) -> Class:
    """Make an estimator a dataclass whose fields are its parameters."""
    dataclasses.dataclass(cls, repr=False, eq=False, match_args=False)
    collect_parameters(cls, cls.__init__)  # type: ignore[misc]
    return cls


def make_generator(random_state: Any) -> np.random.Generator:
    """Draws are made on the host, so that a seed gives the same draws on every device."""
    if isinstance(random_state, int | np.random.Generator):
        return np.random.default_rng(random_state)
    return np.random.default_rng((random_state or np.random).randint(2**31, size=4))


def _is_device(value: Any) -> bool:
    """A nested call passes the `Device` that its caller selected."""
    is_name = isinstance(value, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", value)
    return bool(is_name) or isinstance(value, Device)


_GENERATOR = Predicate(
    lambda v: isinstance(v, GENERATOR_TYPES) or v is np.random, "a NumPy generator"
)
ARRAY = Predicate(lambda value: not isinstance(value, str | None), "an array")
CALLABLE = Predicate(callable, "a function")

DeviceName = Annotated[
    Any,
    Predicate(_is_device, "'auto', 'cpu', 'cuda' or 'cuda:N'"),
    "Where to compute. 'auto' uses a GPU if the input is on one, or if that is faster.",
]
RandomState = Annotated[Any, Integer(0), _GENERATOR, Choice(None), "The seed of all random draws."]
Verbose = Annotated[bool | int, PYTHON_ONLY, "Show a progress bar on standard error."]
Ignored = Annotated[Any, PYTHON_ONLY, "Accepted for compatibility with scikit-learn. No effect."]
MetricName = Annotated[str, Choice(*METRIC_NAMES), "The distance between samples."]
MetricOrPrecomputed = Annotated[
    str,
    Choice(*METRIC_NAMES, "precomputed"),
    "The distance between samples. With 'precomputed', X is a distance matrix.",
]
MetricParams = Annotated[
    dict[str, Any] | None,
    Predicate(lambda value: isinstance(value, Mapping), "a dict"),
    "The metric's p, V or VI. V and VI are estimated from the training samples if not given.",
]
MinkowskiPower = Annotated[
    float | None, Real(exclude_min=True), "The power for metric='minkowski'."
]
