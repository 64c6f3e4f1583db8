"""Reading an .npz file so that damage is detected before any of it is trusted."""

import math
import os
import zipfile
from typing import BinaryIO

import numpy as np

from gpucluster._arrays import Array

_MAX_DEFLATE_RATIO = 1032
_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


def read_archive(file: BinaryIO) -> dict[str, Array]:
    """`zipfile` verifies a member's checksum at its end, so each array must fill its member."""
    max_bytes = _MAX_DEFLATE_RATIO * os.fstat(file.fileno()).st_size
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with archive.open(info) as member:
                shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(member)[0]](member)
                n_bytes = member.tell() + math.prod(shape) * dtype.itemsize
            if not n_bytes == info.file_size <= max_bytes:
                raise ValueError(f"the header of {info.filename} does not match its size")
            with archive.open(info) as member:
                arrays[info.filename.removesuffix(".npy")] = np.lib.format.read_array(member)
    return arrays
