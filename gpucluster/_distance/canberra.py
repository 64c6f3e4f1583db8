"""The Canberra distance: the sum of |x - y| / (|x| + |y|), where 0 / 0 counts as 0."""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_namespace
from gpucluster._distance.base import Metric
from gpucluster._distance.reductions import SumOfTerms


def _compute_terms(x: Array, y: Array) -> Array:
    xp = get_namespace(x)
    denominators = xp.abs(x) + xp.abs(y)
    return xp.abs(x - y) / xp.where(denominators > 0, denominators, 1.0)


METRICS = [Metric("canberra", SumOfTerms(_compute_terms))]
