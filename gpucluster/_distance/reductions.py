"""How two rows are reduced to an rdist. Each is its own type, so compilers specialize on it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpucluster._arrays import Array


class SumOfSquares(NamedTuple):
    p: float = 2.0


class SumOfAbsolutes(NamedTuple):
    p: float = 1.0


class SumOfPowers(NamedTuple):
    p: float


class ScaledNorm(NamedTuple):
    """The norm of order `-p`, accumulated as in `hypot`, so that no power overflows."""

    p: float


class MaxAbsolute(NamedTuple):
    p: float = math.inf


class MismatchCount(NamedTuple):
    p: float = 0.0


class SumOfTerms(NamedTuple):
    """The sum over features of `compute_terms(x, y)`. Only the portable backend computes it.

    `x` and `y` are float64 arrays that broadcast. The result must be a new, non-negative array.
    """

    compute_terms: Callable[[Array, Array], Array]
    p: float = 1.0


Reduction = (
    SumOfSquares
    | SumOfAbsolutes
    | SumOfPowers
    | ScaledNorm
    | MaxAbsolute
    | MismatchCount
    | SumOfTerms
)
SUM_OF_SQUARES = SumOfSquares()
