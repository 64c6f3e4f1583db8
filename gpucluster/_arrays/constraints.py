"""Constraints on scalar parameters, with errors that name the parameter and its value."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Predicate:
    """A set of valid values. `description` names it in errors and help."""

    accepts: Callable[[Any], bool]
    description: str
    convert: Callable[[Any], Any] = lambda value: value

    def check(self, name: str, value: Any) -> Any:
        """Return `value` as a built-in type, or raise `ValueError`."""
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.description}; got {value!r}.")
        return self.convert(value)


class Integer(Predicate):
    def __init__(self, min: int) -> None:
        def accepts(value: Any) -> bool:
            is_integer = isinstance(value, int | numbers.Integral) and not isinstance(value, bool)
            return is_integer and bool(value >= min)

        super().__init__(accepts, f"an integer >= {min}", int)


class Real(Predicate):
    def __init__(self, min: float = 0, max: float = math.inf, exclude_min: bool = False) -> None:
        def accepts(value: Any) -> bool:
            is_real = isinstance(value, float | numbers.Real) and not isinstance(value, bool)
            return is_real and min <= float(value) <= max and not (exclude_min and value == min)

        upper = f" and <= {max:g}" if max < math.inf else ""
        super().__init__(accepts, f"a number {'>' if exclude_min else '>='} {min:g}{upper}", float)


class Choice(Predicate):
    def __init__(self, *values: Any) -> None:
        super().__init__(
            lambda value: isinstance(value, str | None | numbers.Real) and value in values,
            "one of " * (len(values) > 1) + ", ".join(map(repr, values)),
        )
