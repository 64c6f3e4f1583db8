"""Devices, input validation, batching, and the operations that the Array API standard lacks."""

from typing import Any

# NumPy, CuPy and other Array API arrays share no base class or complete protocol.
type Array = Any
