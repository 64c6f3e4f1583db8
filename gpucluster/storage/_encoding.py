"""A model as strict JSON plus named arrays.

A value is a JSON literal, a list, or an object whose one key names its kind.
"""

import math
from collections.abc import Mapping
from typing import Any

import array_api_compat
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from gpucluster._arrays import Array
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.inputs import as_array
from gpucluster._arrays.sparse import is_sparse
from gpucluster._estimator.base import Estimator
from gpucluster.storage._classes import find_class, get_saved_fields

_ROUTED_METHODS = ("fit", "partial_fit", "predict", "score", "transform", "inverse_transform")


def encode_value(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """Return `value` as JSON, and add its arrays to `arrays`. `path` names it."""

    def encode_items(items: Mapping[Any, Any]) -> dict[str, Any]:
        return {key: encode_value(item, f"{path}.{key}", arrays) for key, item in items.items()}

    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        items = list(encode_items(dict(enumerate(value))).values())
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {"dict": encode_items(value)}
    if isinstance(value, Pipeline):
        return {"pipeline": encode_items(dict(value.steps))}
    if type(value) is find_class(name := type(value).__name__):
        sections = {key: encode_items(items) for key, items in _export_estimator(value).items()}
        return {"estimator": {"class": name, **sections}}
    if isinstance(value, np.random.Generator):
        return {"generator": encode_items(value.bit_generator.state)}
    if isinstance(value, np.random.RandomState):
        return {"random_state": encode_items(value.get_state(legacy=False))}
    if is_sparse(value):
        matrix = to_host(value.tocsr())
        csr_parts = [matrix.data, matrix.indices, matrix.indptr, list(matrix.shape)]
        return {"sparse": encode_value(csr_parts, path, arrays)}
    if not (array_api_compat.is_array_api_obj(value) or hasattr(value, "__array__")):
        raise TypeError(f"Cannot save {path}, a {name}: a model file holds no code.")
    array = to_host(as_array(value, path))
    if array.dtype.kind in "OT":
        return {"objects": encode_value(array.tolist(), path, arrays)}
    key = f"{path}.{len(arrays)}" if path in arrays else path
    arrays[key] = array
    return {"array": key}


def _export_estimator(model: Any) -> dict[str, dict[str, Any]]:
    attributes = vars(model)
    if isinstance(model, Estimator):
        fields = get_saved_fields(model).items()
        state = {
            key: field.export(attributes[name])
            for key, (name, field) in fields
            if name in attributes
        }
    else:
        state = {name: value for name, value in attributes.items() if name.endswith("_")}
    routing = BaseEstimator.get_metadata_routing(model)
    requests = {
        method: {
            name: alias
            for name, alias in getattr(routing, method).requests.items()
            if alias is not None
        }
        for method in _ROUTED_METHODS
        if hasattr(model, f"set_{method}_request")
    }
    return {
        "parameters": model.get_params(deep=False),
        "state": state,
        "requests": {method: aliases for method, aliases in requests.items() if aliases},
        "output": attributes.get("_sklearn_output_config", {}),  # set_output has no getter
    }
