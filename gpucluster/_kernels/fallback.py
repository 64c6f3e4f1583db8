"""The CUDA backend, with a portable fallback for each kernel that fails to build on this GPU."""

import functools
import importlib
import warnings
from typing import Any

from gpucluster._kernels import portable
from gpucluster._kernels.interface import KernelBuildError


class BackendWithFallback:
    """Forwards each primitive and step to the module `module_name`, imported on first use."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name
        self._failed_names: set[str] = set()

    @property
    def NAME(self) -> str:
        return "cuda and portable" if self._failed_names else "cuda"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call_function, name)

    def _call_function(self, name: str, *arguments: Any) -> Any:
        if name not in self._failed_names:
            try:
                if function := getattr(importlib.import_module(self._module_name), name, None):
                    return function(*arguments)
            except (ImportError, KernelBuildError) as error:
                self._failed_names.add(name)
                warnings.warn(
                    f"The CUDA kernel {name!r} is unavailable: {error}. "
                    "The slower portable kernel runs on the GPU instead.",
                    RuntimeWarning,
                    stacklevel=1,
                )
        # A step has no portable kernel, and declines by returning None.
        return getattr(portable, name)(*arguments) if name in portable.__all__ else None
