"""Build a tree with one sort: order the rows along a Hilbert curve, then reduce the boxes."""

import numpy as np
import triton
import triton.language as tl

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, get_device
from gpucluster._arrays.ops import take
from gpucluster._kernels.cuda.launcher import jit, launch, launch_together
from gpucluster._kernels.cuda.reductions import reduce_any
from gpucluster._kernels.cuda.tree.nodes import build_nodes
from gpucluster._kernels.interface import LEAF_SIZE, Curve, Tree

_SUBSAMPLE_SIZE = 512
# A query scans every row that has its Hilbert key, so this many distinct rows must not collide.
_MAX_COLLISIONS = 256


def build_tree(rows: Array) -> tuple[Tree, Array] | None:
    """Return the tree and its rows' original indices, or None if too many keys collide."""
    device = get_device(rows)
    n_samples, n_features = rows.shape
    subsample = HOST.put(rows[:: triton.cdiv(n_samples, _SUBSAMPLE_SIZE), :], np.float64)
    low, high = np.quantile(subsample, [0.005, 0.995], axis=0)
    cube_side = max(3 * float((high - low).max()), 1e-200)
    # The midpoint is at a third of the cube, away from the planes where the curve splits it.
    curve = Curve(device.put((low + high) / 2 - cube_side / 3), 1 / cube_side, None)
    keys, order = _sort_along_curve(rows, curve)
    n_leaves = triton.cdiv(n_samples, LEAF_SIZE)
    leaf_keys = device.empty(n_leaves, device.xp.int64)
    has_collision = device.zeros(1, device.xp.int32)
    with launch_together():
        tree = build_nodes(rows, order)
        launch(
            _read_leaf_keys,
            triton.cdiv(n_leaves, 128),
            rows_ptr=tree.rows,
            keys_ptr=keys,
            order_ptr=order,
            leaf_keys_ptr=leaf_keys,
            has_collision_ptr=has_collision,
            n_samples=n_samples,
            N_FEATURES=n_features,
            LAG=_MAX_COLLISIONS,
            STRIDE=LEAF_SIZE,
            BLOCK_M=128,
        )
    if n_samples > _MAX_COLLISIONS and int(has_collision[0]):
        return None
    return tree._replace(curve=curve._replace(leaf_keys=leaf_keys)), order


def sort_queries(rows: Array, tree: Tree) -> tuple[Array, Array, Array] | None:
    """Return the rows in curve order, their original indices, and their nearest leaves on it."""
    if (curve := tree.curve) is None:
        return None
    keys, order = _sort_along_curve(rows, curve)
    leaves = get_device(rows).xp.searchsorted(curve.leaf_keys[1:], take(keys, order), side="left")
    return take(rows, order), order, leaves


def _sort_along_curve(rows: Array, curve: Curve) -> tuple[Array, Array]:
    """Return the rows' Hilbert keys, unsorted, and the indices that sort them."""
    device = get_device(rows)
    n_samples, n_features = rows.shape
    keys = device.empty(n_samples, device.xp.int64)
    launch(
        _compute_hilbert_keys,
        triton.cdiv(n_samples, 256),
        rows_ptr=rows,
        origin_ptr=curve.origin,
        scale=curve.scale,
        keys_ptr=keys,
        n_samples=n_samples,
        N_FEATURES=n_features,
        N_BITS=min(63 // n_features, 30),
        BLOCK_M=256,
    )
    return keys, device.xp.argsort(keys, stable=True)


@jit
def _compute_hilbert_keys(
    rows_ptr: tl.tensor,  # (n_samples, N_FEATURES)
    origin_ptr: tl.tensor,  # (N_FEATURES,)
    scale: tl.tensor,
    keys_ptr: tl.tensor,  # (n_samples,)
    n_samples: tl.tensor,
    N_FEATURES: tl.constexpr,
    N_BITS: tl.constexpr,  # per feature
    BLOCK_M: tl.constexpr,
) -> None:
    """Skilling, "Programming the Hilbert curve" (2004). Rows outside the cube are clamped to it."""
    i = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), n_samples - 1)
    axes = ()
    for j in tl.static_range(N_FEATURES):
        value = tl.load(rows_ptr + i * N_FEATURES + j).to(tl.float64) - tl.load(origin_ptr + j)
        value = tl.minimum(tl.maximum(value * scale, 0), 1) * (2**N_BITS - 1)
        axes += (value.to(tl.int32),)
    key = tl.zeros((BLOCK_M,), tl.int64)
    for level in range(N_BITS):
        bit = N_BITS - 1 - level
        low_bits = (1 << bit) - 1
        digit = (axes[0] >> bit) & 1
        first_axis = axes[0] ^ (digit * low_bits)
        other_axes = ()
        for j in tl.static_range(1, N_FEATURES):
            is_set = (axes[j] >> bit) & 1
            swapped_bits = tl.where(is_set != 0, 0, (first_axis ^ axes[j]) & low_bits)
            first_axis ^= swapped_bits | (is_set * low_bits)
            other_axes += (axes[j] ^ swapped_bits,)
            digit = 2 * digit + is_set
        axes = (first_axis,) + other_axes  # noqa: RUF005
        key = (key << N_FEATURES) | digit
    for log_shift in tl.static_range(6):  # decode the Gray code
        key ^= key >> (1 << log_shift)
    tl.store(keys_ptr + i, key)


@jit
def _read_leaf_keys(
    rows_ptr: tl.tensor,  # (n_samples, N_FEATURES), sorted
    keys_ptr: tl.tensor,  # (n_samples,), unsorted
    order_ptr: tl.tensor,  # (n_samples,)
    leaf_keys_ptr: tl.tensor,  # receives the key of each row i that is a multiple of STRIDE
    has_collision_ptr: tl.tensor,  # (1,): set if rows i and i + LAG differ but have equal keys
    n_samples: tl.tensor,
    N_FEATURES: tl.constexpr,
    LAG: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    leaves = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    leaves = tl.minimum(leaves, (n_samples - 1) // STRIDE)
    left = leaves * STRIDE
    right = tl.minimum(left + LAG, n_samples - 1)
    left_keys = tl.load(keys_ptr + tl.load(order_ptr + left))
    tl.store(leaf_keys_ptr + leaves, left_keys)
    mask = (right == left + LAG) & (left_keys == tl.load(keys_ptr + tl.load(order_ptr + right)))
    is_different = left < 0  # all false
    for j in tl.static_range(N_FEATURES):
        left_value = tl.load(rows_ptr + left * N_FEATURES + j, mask, 0)
        is_different |= left_value != tl.load(rows_ptr + right * N_FEATURES + j, mask, 0)
    if reduce_any(is_different):
        tl.store(has_collision_ptr, 1)
