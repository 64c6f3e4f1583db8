"""Tile sizes of the kernels that multiply matrices. `python -m bench.tiles` sweeps them."""

from typing import NamedTuple

from gpucluster._kernels.cuda import launcher


class TileSize(NamedTuple):
    block_m: int  # samples or queries
    block_n: int  # centers or targets
    block_k: int  # maximum features per dot product; half as many for float64
    num_warps: int
    num_stages: int


# A column for each class of GPU: with over 160 kB of shared memory for a program; with 99 kB;
# and sm_75, where Triton uses no tensor cores, so that a thread holds its operands in registers.
TILE_SIZES = {
    "assign": ((128, 64, 128, 4, 3), (128, 64, 128, 8, 2), (64, 32, 16, 8, 1)),
    "assign, wide": ((128, 64, 64, 8, 3), (128, 64, 64, 8, 3), (64, 32, 16, 8, 1)),
    "assign, few features": ((512, 1, 16, 4, 1),) * 3,
    "assign, local": ((64, 16, 32, 2, 1), (64, 16, 32, 2, 1), (64, 16, 16, 8, 1)),
    "assign, local, wide": ((64, 16, 32, 4, 1), (64, 16, 32, 4, 1), (64, 16, 16, 8, 1)),
    "assign, refine": ((64, 32, 128, 4, 1), (32, 32, 64, 4, 1), (32, 32, 16, 4, 1)),
    "compare centers": ((16, 64, 128, 4, 2), (16, 64, 128, 4, 2), (16, 32, 16, 4, 1)),
    "seeding": ((64, 16, 32, 4, 1), (64, 16, 32, 4, 1), (32, 16, 16, 4, 1)),
    "cells": ((32, 64, 32, 8, 1), (32, 64, 32, 8, 1), (32, 32, 16, 8, 1)),
    # `block_n` is at most 64, the bits in a row's mask of inexact entries.
    "matrix": ((64, 64, 16, 4, 1), (64, 32, 16, 4, 1), (32, 32, 16, 8, 1)),
    "matrix, converted": ((64, 64, 32, 4, 2), (64, 64, 32, 4, 2), (32, 32, 16, 8, 1)),
    "matrix, float64": ((64, 64, 16, 8, 1), (32, 32, 16, 8, 1), (32, 32, 16, 8, 1)),
    # Densities have (samples, components, monomials), and moments the reverse.
    # With digits, Triton spreads the warps along `block_m` only if it exceeds `block_n`.
    "densities": ((128, 32, 16, 4, 1), (32, 16, 16, 4, 1), (32, 16, 16, 4, 1)),
    "densities, digits": ((64, 32, 32, 4, 1),) * 3,
    "moments": ((32, 32, 16, 2, 1), (32, 16, 16, 4, 1), (32, 16, 16, 4, 1)),
    "moments, digits": ((64, 32, 32, 4, 1),) * 3,
    "search": ((128, 64, 128, 4, 3), (128, 64, 128, 4, 2), (32, 32, 16, 8, 1)),
    "search, wide": ((128, 128, 32, 8, 4), (128, 64, 64, 8, 3), (32, 32, 16, 8, 1)),
    "search, wide, labels": ((128, 64, 64, 8, 3), (128, 64, 64, 8, 3), (32, 32, 16, 8, 1)),
}


def get_gpu_class() -> int:
    """Return the current GPU's column of `TILE_SIZES`."""
    capability = launcher.get_capability()
    return 2 if capability < 80 else 0 if capability in (80, 90, 100, 103) else 1


def get_tile_size(kernel_name: str, itemsize: int = 4) -> TileSize:
    tile = TileSize(*TILE_SIZES[kernel_name][get_gpu_class()])
    return tile._replace(block_k=max(tile.block_k * 4 // itemsize, 16))
