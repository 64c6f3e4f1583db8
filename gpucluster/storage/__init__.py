"""Saving and loading fitted models."""

import json
import os
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpucluster.storage._archive import read_archive
from gpucluster.storage._decoding import Decoder
from gpucluster.storage._encoding import encode_value
from gpucluster.storage._files import replace_atomically
from gpucluster.storage._migration import migrate_format_1

__all__ = ["FORMAT_VERSION", "load", "save"]

FORMAT_VERSION = 2


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator, or a `Pipeline` that ends in one, to `path`.

    The file is an .npz of plain arrays and a JSON manifest. It holds no code.

    Examples
    --------
    >>> import pathlib, tempfile, gpucluster
    >>> model = gpucluster.KMeans(2, init=[[0], [9]]).fit([[0], [1], [9]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     gpucluster.save(model, pathlib.Path(directory, "model.npz"))
    ...     print([path.name for path in pathlib.Path(directory).iterdir()])
    ['model.npz']
    """
    check_is_fitted(model)
    arrays: dict[str, Any] = {}
    encoded = encode_value(model, "model", arrays)
    try:
        Decoder(arrays, "auto").decode(encoded)
    except ValueError as error:
        raise ValueError(f"The model is inconsistent, so load would refuse it: {error}") from None
    manifest = {"format": "gpucluster", "version": FORMAT_VERSION, "model": encoded}
    arrays["manifest"] = np.frombuffer(json.dumps(manifest, allow_nan=False).encode(), np.uint8)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def load(path: str | os.PathLike[str], device: str = "auto") -> Any:
    """Read a model that `save` wrote. Its arrays are NumPy's, and it computes on `device`.

    Raises `ValueError` if the file is damaged, inconsistent or from a later release.

    Examples
    --------
    >>> import pathlib, tempfile, gpucluster
    >>> model = gpucluster.KMeans(2, init=[[0], [9]]).fit([[0], [1], [9]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     gpucluster.save(model, path := pathlib.Path(directory, "model.npz"))
    ...     gpucluster.load(path).predict([[8]]).tolist()
    [1]
    """
    with open(path, "rb") as file:
        try:
            arrays = read_archive(file)
            manifest = json.loads(arrays["manifest"].tobytes())
            if (version := manifest["version"]) <= FORMAT_VERSION:
                encoded = migrate_format_1(manifest["model"]) if version == 1 else manifest["model"]
                check_is_fitted(model := Decoder(arrays, device).decode(encoded))
                return model
        except MemoryError:
            raise
        except Exception as error:  # the zip, .npy and JSON parsers raise many types
            raise ValueError(f"{path} is damaged, or is not a gpucluster model: {error}") from None
    raise ValueError(
        f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}, "
        "so upgrade gpucluster."
    )
