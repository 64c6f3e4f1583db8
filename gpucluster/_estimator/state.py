"""Fitted state. Each estimator declares its attributes as `Field`s.

`fit` installs those attributes, `save` writes them and `load` validates them. Dimensions are
named, and every field that names one must agree on its size.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer, Predicate
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.inputs import MAX_ABS_VALUE, as_array
from gpucluster._arrays.sparse import as_canonical_csr, is_sparse
from gpucluster._distance.registry import get_metric

TEXT = Predicate(lambda value: isinstance(value, str), "a string")
BOOLEAN = Predicate(lambda value: isinstance(value, bool), "True or False")


@dataclass
class Field:
    """An attribute that is not saved, unless a subclass describes it."""

    _: KW_ONLY
    # The name in a saved model. A private attribute needs one; a public one has its own name.
    key: str | None = None
    is_optional: bool = False
    # Whether `fit` converts the value to the input's kind of array.
    is_output: bool = False

    def export(self, value: Any) -> Any:
        return value

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        """Return the attribute for an exported `value`, or raise `ValueError`."""
        return value


def _check_size(name: str, dimension: str, length: int, sizes: dict[str, int]) -> None:
    if sizes.setdefault(dimension, length) != length:
        raise ValueError(f"{name} has {dimension}={length}, but the model has {sizes[dimension]}.")


@dataclass
class ValueField(Field):
    constraint: Predicate

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        return self.constraint.check(name, value)


@dataclass
class SizeField(Field):
    dimension: str

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        _check_size(name, self.dimension, Integer(1).check(name, value), sizes)
        return value


@dataclass
class ArrayField(Field):
    # The names of the dimensions, separated by spaces; a number for a fixed size. None for any.
    shape: str | None
    _: KW_ONLY
    # NumPy's characters for the valid kinds of dtype. None for any.
    kinds: str | None = "f"
    # The range of an index: from `min`, to below the size of the dimension `below`.
    min: float | None = None
    below: str | None = None
    allows_infinity: bool = False
    allows_sparse: bool = False

    def export(self, value: Any) -> Any:
        return to_host(value if is_sparse(value) else as_array(value, "A fitted attribute"))

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        if self.allows_sparse and is_sparse(value):
            value = as_canonical_csr(value)
        elif not isinstance(value, np.ndarray):
            raise ValueError(f"{name} must be an array; got {type(value).__name__}.")
        if self.kinds is not None and value.dtype.kind not in self.kinds:
            raise ValueError(f"{name} cannot have dtype {value.dtype}.")
        if self.shape is not None:
            if value.ndim != len(dimensions := self.shape.split()):
                raise ValueError(
                    f"{name} must have {len(dimensions)} dimensions; got {value.ndim}."
                )
            for dimension, length in zip(dimensions, value.shape, strict=True):
                _check_size(
                    name,
                    dimension,
                    length,
                    {dimension: int(dimension)} if dimension.isdigit() else sizes,
                )
        values = value.data if is_sparse(value) else value
        if self.kinds is not None and values.size and not self.allows_infinity:
            low = -(MAX_ABS_VALUE**2) if self.min is None else self.min
            high = MAX_ABS_VALUE**2 if self.below is None else sizes.get(self.below, np.inf) - 1
            if not low <= float(values.min()) <= float(values.max()) <= high:
                raise ValueError(f"{name} has values outside the range from {low:g} to {high:g}.")
        return value


class MetricField(Field):
    def export(self, value: Any) -> Any:
        return value.get_state()

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        metric = get_metric(value["name"]).restore(value, sizes["n_features"])
        sizes["n_transformed_features"] = metric.count_output_features(sizes["n_features"])
        return metric


class LinkageField(ArrayField):
    def __init__(self) -> None:
        super().__init__("n_merges 4", allows_infinity=True)

    def restore(self, name: str, value: Any, sizes: dict[str, int]) -> Any:
        check_linkage(super().restore(name, value, sizes))
        _check_size(name, "n_samples", len(value) + 1, sizes)
        sizes["n_nodes"] = 2 * len(value) + 1
        return value


def check_linkage(matrix: Array) -> None:
    """Compiled code indexes with a linkage matrix's entries, and does not check bounds."""
    n_samples = len(matrix) + 1
    children = matrix[:, :2]
    is_valid = (children >= 0) & (children < np.arange(n_samples, 2 * n_samples - 1)[:, None])
    if matrix.dtype == np.float64 and is_valid.all() and (children == np.floor(children)).all():
        children = children.astype(np.int64)
        sizes = np.concatenate([np.ones(n_samples), matrix[:, 3]])
        is_tree = n_samples > 1 and np.bincount(children.ravel()).max() == 1
        if is_tree and (sizes[children].sum(axis=1) == matrix[:, 3]).all():
            return
    raise ValueError("linkage_ is not a valid linkage matrix.")


def make_index_field(shape: str, below: str | None, min: int = 0, **options: Any) -> ArrayField:
    return ArrayField(shape, kinds="iu", min=min, below=below, **options)


def make_labels_field(below: str | None, min: int = 0) -> ArrayField:
    """Optional, as Dask labels have to be deleted before saving."""
    return make_index_field("n_samples", below, min, is_output=True, is_optional=True)
