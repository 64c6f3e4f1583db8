"""An image split into tiles about one segment wide, each with a few candidate centers."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import map_blocks
from gpucluster._arrays.ops import as_contiguous, find_nonzero, scatter, take
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._search.block_index import BlockIndex

# Per-tile sums are scaled by this and rounded, so that their total does not depend on the order.
_FIXED_POINT_SCALE = 2.0**12


class Tiles:
    """Every `strides`-th pixel of a volume, grouped by tile.

    A pixel's features are its offset in the tile, its color and a constant 1. A center is 3
    coordinates followed by a color.
    """

    def __init__(self, planes: Array, mask: Array | None, scales: Array, strides: Array) -> None:
        self.device = device = get_device(planes)
        xp = device.xp
        lattice = tuple(slice(int(stride) // 2, None, int(stride)) for stride in strides)
        planes = planes[:, *lattice]
        self.mask = None if mask is None else mask[lattice]
        self.shape = planes.shape[1:]
        spacings = scales * strides
        max_tile_shape = np.minimum(self.shape, 64 if self.shape[0] == 1 else 16)
        self.tile_shape = np.clip(np.round(1 / spacings), 1, max_tile_shape).astype(int).tolist()
        self.grid_shape = (-(-np.array(self.shape) // self.tile_shape)).tolist()
        self.padded_shape = tuple(np.multiply(self.grid_shape, self.tile_shape).tolist())
        midpoint = (np.array(self.tile_shape) - 1) / 2
        corners = np.indices(self.grid_shape).reshape(3, -1).T * self.tile_shape
        self.midpoints = device.put((corners + midpoint) * spacings + strides // 2 * scales)
        offsets = (np.indices(self.tile_shape).reshape(3, -1).T - midpoint) * spacings
        self.offsets = device.put(as_contiguous(offsets.T), xp.float32)
        is_valid = device.full(self.shape, True, xp.bool) if self.mask is None else self.mask
        self.is_valid = self._split_into_tiles(is_valid[None, ...])
        self.colors = self._split_into_tiles(planes)

    def _split_into_tiles(self, planes: Array) -> Array:
        """Zero-pad (n_channels, *shape) `planes`, and return (n_tiles, n_channels, n_pixels)."""
        xp = self.device.xp
        n_channels = planes.shape[0]
        padded = self.device.zeros((n_channels, *self.padded_shape), planes.dtype)
        padded[:, *map(slice, self.shape)] = planes
        split_shape = itertools.chain(*zip(self.grid_shape, self.tile_shape, strict=True))
        tiled = xp.permute_dims(
            xp.reshape(padded, (n_channels, *split_shape)), (1, 3, 5, 0, 2, 4, 6)
        )
        return xp.reshape(tiled, (math.prod(self.grid_shape), n_channels, -1))

    def find_candidates(self, centers: Array) -> Array:
        """Return the (n_tiles, n_candidates) indices of the centers nearest to each tile."""
        index = BlockIndex(as_contiguous(centers[:, :3]), EUCLIDEAN)
        k = min(12 if self.shape[0] == 1 else 32, index.n_samples)
        return index.find_nearest(index.make_queries(self.midpoints), k)[1]

    def _map_assignments(
        self, centers: Array, candidates: Array, reduce: Callable[..., Any]
    ) -> list[Any]:
        """Return `reduce(origins, indices, features, is_nearest, tiles)` for each block of tiles.

        `origins` is (n_features, n_tiles), `indices` is the block's transposed `candidates`, and
        `is_nearest` is (n_candidates, n_tiles, n_pixels). NumPy is fast only on a long last axis.
        """
        device = self.device
        xp = device.xp
        columns = as_contiguous(centers.T)
        n_tiles, n_candidates = candidates.shape
        n_pixels = self.colors.shape[2]
        n_features = centers.shape[1]

        def assign_block(start: int, stop: int) -> Any:
            indices = as_contiguous(candidates[start:stop, :].T)
            local_centers = xp.take(columns, xp.reshape(indices, (-1,)), axis=1)
            local_centers = xp.reshape(local_centers, (n_features, n_candidates, -1))
            # float32 is accurate relative to a tile's midpoint and its nearest center's color.
            base_colors = xp.astype(local_centers[3:, 0, :], xp.float32)
            origins = xp.concat(
                [self.midpoints[start:stop, :].T, xp.astype(base_colors, xp.float64)]
            )
            shifted = xp.astype(local_centers - origins[:, None, :], xp.float32)
            weights = xp.concat([-2 * shifted, xp.sum(shifted * shifted, axis=0, keepdims=True)])
            features = device.empty((stop - start, n_features + 1, n_pixels), xp.float32)
            features[:, :3, :] = self.offsets
            features[:, 3:-1, :] = self.colors[start:stop, ...] - base_colors.T[:, :, None]
            features[:, -1, :] = 1.0
            scores = as_contiguous(xp.permute_dims(weights, (2, 1, 0))) @ features
            scores = as_contiguous(xp.permute_dims(scores, (1, 0, 2)))
            is_nearest = scores == xp.min(scores, axis=0)
            return reduce(origins, indices, features, is_nearest, slice(start, stop))

        return map_blocks(assign_block, n_tiles, n_candidates * (4 * n_pixels + 100), device)

    def update_centers(self, centers: Array, candidates: Array) -> Array:
        """Return the mean of the pixels nearest to each center, or the center if it has none."""
        xp = self.device.xp
        n_centers, n_features = centers.shape

        def sum_features(
            origins: Array, indices: Array, features: Array, is_nearest: Array, tiles: slice
        ) -> tuple[Array, Array]:
            membership = xp.astype(is_nearest & self.is_valid[tiles, 0, :], xp.float32)
            sums = xp.permute_dims(membership, (1, 0, 2)) @ features.mT
            # Most (tile, candidate) pairs have no pixels.
            pairs = find_nonzero(sums[..., -1] > 0)
            sums = take(xp.reshape(sums, (-1, n_features + 1)), pairs)
            sums = as_contiguous(xp.astype(sums.T, xp.float64))
            sums[:-1, :] += sums[-1, :] * xp.take(origins, pairs // indices.shape[0], axis=1)
            labels = take(xp.reshape(indices.T, (-1,)), pairs)
            targets = (
                labels + self.device.arange(0, (n_features + 1) * n_centers, n_centers)[:, None]
            )
            quantized = xp.astype(xp.round(sums * _FIXED_POINT_SCALE), xp.int64)
            return xp.reshape(targets, (-1,)), xp.reshape(quantized, (-1,))

        totals = self.device.zeros(n_centers * (n_features + 1), xp.int64)
        for targets, values in self._map_assignments(centers, candidates, sum_features):
            scatter("add", totals, targets, values)
        totals = xp.astype(xp.reshape(totals, (-1, n_centers)), xp.float64)
        means = totals[:-1, :] / xp.maximum(totals[-1, :], 1.0)
        return xp.where(totals[-1, :] > 0, means, centers.T).T

    def assign_labels(self, centers: Array) -> Array:
        """Return a volume of each pixel's nearest center, or -1 outside the mask."""
        xp = self.device.xp

        def select_labels(
            origins: Array, indices: Array, features: Array, is_nearest: Array, tiles: slice
        ) -> Array:
            labels = xp.astype(is_nearest, xp.int32) * xp.astype(indices, xp.int32)[..., None]
            return xp.max(labels, axis=0)

        tiled = xp.concat(
            self._map_assignments(centers, self.find_candidates(centers), select_labels)
        )
        tiled = xp.reshape(tiled, (*self.grid_shape, *self.tile_shape))
        padded = xp.reshape(xp.permute_dims(tiled, (0, 3, 1, 4, 2, 5)), self.padded_shape)
        labels = padded[*map(slice, self.shape)]
        return labels if self.mask is None else xp.where(self.mask, labels, -1)
