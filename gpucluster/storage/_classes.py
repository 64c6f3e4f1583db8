"""The classes that a model file may name. No other is ever instantiated."""

import importlib
from typing import Any

from gpucluster._estimator.state import Field

# Pipeline steps of scikit-learn whose public attributes are their whole state, by module.
_TRANSFORMER_MODULES = {
    **dict.fromkeys(
        ("MaxAbsScaler", "MinMaxScaler", "Normalizer", "RobustScaler", "StandardScaler"),
        "sklearn.preprocessing",
    ),
    **dict.fromkeys(("PCA", "TruncatedSVD"), "sklearn.decomposition"),
}


def find_class(name: str) -> Any:
    """Return the named estimator or transformer class, or None."""
    # Through the package, which imports an estimator only when it is first used.
    module = importlib.import_module(_TRANSFORMER_MODULES.get(name, "gpucluster"))
    return getattr(module, name) if name in module.__all__ and name[0].isupper() else None


def get_saved_fields(cls: Any) -> dict[str, tuple[str, Field]]:
    """Return an estimator's attribute name and field for each key of its saved state."""
    return {
        field.key or name: (name, field)
        for name, field in cls._fields.items()
        if field.key or not name.startswith("_")
    }
