"""A replacement for `launcher.run` that runs Triton's interpreter on NumPy arrays."""

from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from gpucluster._kernels.cuda import launcher

launched = []


def build_arguments(variant, make_value):
    """Return the keyword arguments of `variant`; each runtime one is `make_value(type_name)`."""
    constants = dict(variant.constants)

    def build_argument(path, signature):
        if isinstance(signature, tuple):
            return signature._make(build_argument((*path, i), s) for i, s in enumerate(signature))
        return constants[path] if path in constants else make_value(signature)

    return {
        name: build_argument((i,), variant.signature[i])
        for i, name in enumerate(variant.kernel.arg_names)
    }


def _make_tensor(value, type_name):
    dtype = tl.str_to_ty(type_name, None)
    if type_name.startswith("*"):
        value = np.uint64(launcher.get_address(value))
    return tl.tensor(TensorHandle(np.array([value]), dtype), dtype)


def run(launches):
    for launch in launches:
        _run_variant(*launch)


def _run_variant(variant, values, n_programs):
    launched.append(variant)
    remaining = iter(values)
    arguments = build_arguments(variant, lambda type_name: _make_tensor(next(remaining), type_name))
    patch_language = interpreter._patch_lang
    patched_modules = {}

    def patch_language_once(function):
        """Triton patches its language at every nested call, which takes half of the run time."""
        if function.__module__ not in patched_modules:
            patched_modules[function.__module__] = patch_language(function)
        return patched_modules[function.__module__]

    with (
        np.errstate(all="ignore"),  # a GPU overflows and compares with infinity silently
        mock.patch.object(interpreter, "_patch_lang", patch_language_once),
        # Triton would convert the integers in a named tuple of constants to tensors.
        mock.patch.object(interpreter, "_implicit_cvt", lambda value: value),
    ):
        variant.kernel[(n_programs,)](**arguments)


def multiply_with_truncation(builder, left, right, accumulator, *_):
    """The least accurate tensor core: it aligns four products and the sum, and truncates each."""
    total = accumulator.data.astype(float)
    for start in range(0, left.data.shape[1], 4):
        features = slice(start, start + 4)
        products = left.data.T[features, :, None].astype(float) * right.data[features, None, :]
        terms = np.concatenate([total[None], products])
        total = _truncate(terms, np.abs(terms).max(axis=0)).sum(axis=0)
        total = _truncate(total, total)
    return TensorHandle(total.astype(np.float32), accumulator.dtype.scalar)


def _truncate(values, reference):
    """Truncate `values` to the unit in the last place of float32 `reference`."""
    units = np.ldexp(1.0, np.frexp(reference)[1] - 24)
    return np.trunc(values / units) * units
