"""Rebuilding and validating the model that `_encoding` describes."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn
from sklearn.pipeline import Pipeline

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Real
from gpucluster._arrays.sparse import make_csr
from gpucluster._estimator.base import Estimator
from gpucluster.storage._classes import find_class, get_saved_fields

_BIT_GENERATORS = Choice("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


@dataclass
class Decoder:
    arrays: Mapping[str, Array]
    device: str

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        match kind:
            case "array":
                return self.arrays[content]
            case "float":
                return float(content)
            case "tuple":
                return tuple(self.decode(content))
            case "objects":
                return np.array(self.decode(content), dtype=object)
            case "dict":
                return self._decode_items(content)
            case "sparse":
                return _restore_sparse(*self.decode(content))
            case "generator" | "random_state":
                return _restore_generator(
                    self._decode_items(content), is_legacy=kind == "random_state"
                )
            case "pipeline":
                return _restore_pipeline(self._decode_items(content))
            case "estimator":
                return self._restore_estimator(content)
        raise ValueError(f"{kind!r} is not a kind of value.")

    def _decode_items(self, items: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.decode(item) for key, item in items.items()}

    def _restore_estimator(self, record: Mapping[str, Any]) -> Any:
        if (cls := find_class(record["class"])) is None:
            raise ValueError(f"{record['class']!r} is not a class that can be loaded.")
        model = cls(**self._decode_items(record["parameters"]))
        state = self._decode_items(record["state"])
        if isinstance(model, Estimator):
            model.device = self.device
            _restore_state(model, state)
        else:
            vars(model).update({name: value for name, value in state.items() if name.endswith("_")})
        # Only the migration from format 1 gives these.
        vars(model).update(self._decode_items(record.get("unchecked_attributes", {})))
        if record["output"]:
            model.set_output(**record["output"])
        with sklearn.config_context(enable_metadata_routing=True):
            for method, aliases in self._decode_items(record["requests"]).items():
                getattr(model, f"set_{method}_request")(**aliases)
        return model


def _restore_state(model: Estimator, state: dict[str, Any]) -> None:
    sizes: dict[str, int] = {}
    for key, (name, field) in get_saved_fields(model).items():
        if key in state:
            setattr(model, name, field.restore(key, state.pop(key), sizes))
        elif not field.is_optional:
            raise ValueError(f"{type(model).__name__} lacks {key}.")
    if state:
        raise ValueError(f"{type(model).__name__} has no field {min(state)}.")
    model._check_state()


def _restore_sparse(values: Array, indices: Array, indptr: Array, shape: list[int]) -> Any:
    # SciPy's check skips `indptr` unless its last value is positive, and then writes out of bounds.
    if indptr[-1] != len(values) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError("indptr must ascend to the number of stored values.")
    matrix = make_csr(values, indices, indptr, (shape[0], shape[1]))
    matrix.check_format()
    return matrix


def _restore_generator(state: dict[str, Any], is_legacy: bool) -> Any:
    name = _BIT_GENERATORS.check("bit_generator", state["bit_generator"])
    # NumPy indexes its buffers with these positions, and does not check them.
    Real(0, 624).check("pos", state["state"].get("pos", 0))
    Real(0, 4).check("buffer_pos", state.get("buffer_pos", 0))
    bit_generator = getattr(np.random, name)()
    if not is_legacy:
        bit_generator.state = state
        return np.random.Generator(bit_generator)
    random_state = np.random.RandomState(bit_generator)
    random_state.set_state(state)
    return random_state


def _restore_pipeline(steps: dict[str, Any]) -> Any:
    """Check each step's arrays by transforming one sample, and its width against the next's."""
    fitted_steps = [step for step in steps.values() if hasattr(step, "n_features_in_")]
    for step, next_step in itertools.pairwise(fitted_steps):
        if isinstance(step, Estimator | Pipeline):
            continue
        if max(step.n_features_in_, 1) > 2**28:
            raise ValueError(f"{type(step).__name__} has n_features_in_={step.n_features_in_}.")
        with warnings.catch_warnings(action="ignore"):  # the sample has no feature names
            n_outputs = step.transform(np.zeros((1, step.n_features_in_))).shape[1]
        for name, value in vars(step).items():
            if getattr(value, "ndim", 0) and value.shape[-1] not in (
                step.n_features_in_,
                n_outputs,
            ):
                raise ValueError(
                    f"{name} of {type(step).__name__} cannot have shape {value.shape}."
                )
        if n_outputs != next_step.n_features_in_:
            raise ValueError(
                f"{type(step).__name__} gives {n_outputs} features, "
                f"but the next step takes {next_step.n_features_in_}."
            )
    return Pipeline(list(steps.items()))
