"""The launches that find the nearest of one set of centers, for few features or many."""

import weakref
from typing import Any

import triton

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import fits_in_budget
from gpucluster._kernels.cuda.half import (
    HalfRows,
    HalfTransform,
    allocate_half_rows,
    convert_to_half,
    count_padded_features,
    fit_half_transform,
    get_conversion_tile,
    needs_float64,
)
from gpucluster._kernels.cuda.kmeans.anchored import filter_by_anchor
from gpucluster._kernels.cuda.kmeans.differences import (
    MAX_FEATURES,
    filter_by_differences,
    filter_groups_by_differences,
    refine_by_differences,
)
from gpucluster._kernels.cuda.kmeans.grouping import (
    count_counters,
    count_tile_programs,
    make_grouping,
    sort_entries,
)
from gpucluster._kernels.cuda.kmeans.products import (
    MAX_CANDIDATES,
    HalfCenters,
    ProductConfig,
    filter_by_products,
    refine_by_products,
)
from gpucluster._kernels.cuda.kmeans.pruning import (
    Movement,
    compare_centers,
    prepare_centers,
    update_bounds,
)
from gpucluster._kernels.cuda.kmeans.results import Problem, RowList
from gpucluster._kernels.cuda.launcher import launch
from gpucluster._kernels.cuda.lists import get_index_dtype
from gpucluster._kernels.cuda.tile_sizes import get_tile_size
from gpucluster._kernels.cuda.tiles import make_filter_config
from gpucluster._kernels.interface import AffineTransform, Bounds, CenterShifts

# A smaller scan of every center is faster than the launches that would prune it.
_PRUNING_MIN_OPERATIONS = 2**30
_MIN_SAMPLES_PER_CLUSTER = 16
# With few features and fewer clusters, scanning them all is faster than grouping the samples.
_GROUPING_MIN_CLUSTERS = 256
_MAX_PROGRAMS = 2048
_MAX_CANDIDATE_ENTRIES = 2**24


def make_search(
    rows: Array, centers: Array, affine: AffineTransform, cache: dict[str, Any]
) -> "_Search":
    search_type = _DifferenceSearch if rows.shape[1] <= MAX_FEATURES.value else _ProductSearch
    return search_type(rows, centers, affine, cache)


class _Search:
    """The launches for one set of centers. Subclasses filter and refine."""

    transform: HalfTransform
    half_centers: HalfCenters | None = None
    points: Array
    can_group: bool

    def __init__(
        self, rows: Array, centers: Array, affine: AffineTransform, cache: dict[str, Any]
    ) -> None:
        self.device = device = get_device(rows)
        self.n_samples, self.n_features = rows.shape
        self.n_clusters = centers.shape[0]
        self.problem = Problem(rows, self.n_samples, centers, self.n_clusters, None)
        self.affine = affine
        self.cache = cache
        self.use_float64 = needs_float64(affine, rows, centers)
        self._lengths = device.empty(8, device.xp.int64)

    def update(self, bounds: Bounds, previous_centers: Array | None) -> None:
        device = self.device
        movement = stale = None
        if previous_centers is not None and self._should_prune():
            radii, counts = self._get_zeros()
            movement = Movement(
                previous_centers, device.empty(self.n_clusters, device.xp.float32), radii
            )
        tile = get_conversion_tile(self.n_features)
        launch(
            prepare_centers,
            triton.cdiv(self.n_clusters, 16),
            problem=self.problem,
            n_features=self.n_features,
            transform=self.transform,
            centers=self.half_centers,
            points_ptr=self.points,
            movement=movement,
            bound_ptrs=bounds,
            lengths_ptr=self._lengths,
            USE_FLOAT64=self.use_float64,
            BLOCK_M=16,
            BLOCK_K=tile["BLOCK_K"],
        )
        ambiguous = self._make_list(0)
        if movement is not None:
            stale = self._make_list(1)
            self._prune(bounds, movement, counts, stale, ambiguous)
        self._filter(stale, bounds, ambiguous)
        self._refine(ambiguous, bounds)

    def find_other_nearest(self, bounds: Bounds, excluded: Array) -> None:
        """After `update`, find each sample's nearest center other than `excluded`."""
        self.problem = self.problem._replace(excluded=excluded)
        ambiguous = self._make_list(2)
        self._filter(None, bounds, ambiguous)
        self._refine(ambiguous, bounds)

    def _make_list(self, index: int) -> RowList:
        """Lengths are 16 bytes apart, because their alignment selects the compiled variant."""
        indices = self.device.empty(self.n_samples, get_index_dtype(self.device, self.n_samples))
        return RowList(indices, self._lengths[2 * index :])

    def _should_prune(self) -> bool:
        n_operations = self.n_samples * self.n_clusters * (self.n_features + 64)
        return (
            n_operations > _PRUNING_MIN_OPERATIONS
            and self.n_samples >= _MIN_SAMPLES_PER_CLUSTER * self.n_clusters
            and fits_in_budget(8 * self.n_clusters**2, self.device)
        )

    def _get_zeros(self) -> tuple[Array, Array]:
        """Return the radii and the grouping's counts, which the kernels set back to zero."""
        xp = self.device.xp
        if self.cache.get("n_clusters") != self.n_clusters:
            n_counters = count_counters(self.n_samples, self.n_clusters)
            self.cache["n_clusters"] = self.n_clusters
            self.cache["radii"] = self.device.zeros(self.n_clusters, xp.int32)
            self.cache["counts"] = self.device.zeros(n_counters + 1, xp.int64)
        return self.cache["radii"], self.cache["counts"]

    def _prune(
        self, bounds: Bounds, movement: Movement, counts: Array, stale: RowList, ambiguous: RowList
    ) -> None:
        """List the `stale` samples to compare with every center, and filter the others."""
        device = self.device
        xp = device.xp
        shifts = CenterShifts(
            movement.center_shifts,
            *(device.empty(self.n_clusters, xp.float32) for _ in range(4)),
            center_distances=device.empty((self.n_clusters, self.n_clusters), xp.float32),
        )
        is_local = device.empty(self.n_clusters, xp.bool)
        config, options = self._get_config("compare centers")
        launch(
            compare_centers,
            triton.cdiv(self.n_clusters, config.BLOCK_M),
            **options,
            n_clusters=self.n_clusters,
            transform=self.transform,
            centers=self.half_centers,
            points_ptr=self.points,
            radii_ptr=movement.radii,
            shift_ptrs=shifts,
            is_local_ptr=is_local,
            TILE=config,
        )
        grouping = (
            make_grouping(device, self.n_samples, self.n_clusters, counts)
            if self.can_group
            else None
        )
        launch(
            update_bounds,
            triton.cdiv(self.n_samples, 512),
            bound_ptrs=bounds,
            shift_ptrs=shifts,
            is_local_ptr=is_local,
            n_samples=self.n_samples,
            stale=stale,
            grouping=grouping,
            BLOCK_M=512,
        )
        if grouping is not None:
            sort_entries(grouping)
            n_programs = min(
                count_tile_programs(grouping), max(_MAX_CANDIDATE_ENTRIES // self.n_clusters, 512)
            )
            self._filter_groups(
                n_programs,
                problem=self.problem,
                grouping=grouping,
                center_distances_ptr=shifts.center_distances,
                candidates_ptr=device.empty((n_programs, self.n_clusters), xp.int32),
                bound_ptrs=bounds,
                ambiguous=ambiguous,
            )

    def _get_config(self, kernel_name: str) -> tuple[ProductConfig, dict[str, int]]:
        """Return a kernel's tile shape and its launch options."""
        tile = get_tile_size(kernel_name)
        n_padded = self.n_features if self.half_centers is None else self.half_centers.rows.shape[1]
        block_k = min(n_padded & -n_padded, tile.block_k)
        options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
        return ProductConfig(n_padded, tile.block_m, tile.block_n, block_k), options

    def _filter(self, stale: RowList | None, bounds: Bounds, ambiguous: RowList) -> None:
        raise NotImplementedError

    def _filter_groups(self, n_programs: int, **arguments: Any) -> None:
        raise NotImplementedError

    def _refine(self, ambiguous: RowList, bounds: Bounds) -> None:
        raise NotImplementedError


class _DifferenceSearch(_Search):
    def __init__(
        self, rows: Array, centers: Array, affine: AffineTransform, cache: dict[str, Any]
    ) -> None:
        super().__init__(rows, centers, affine, cache)
        self.transform = HalfTransform(*affine, factor=None)
        self.points = self.device.empty(
            (self.n_clusters, MAX_FEATURES.value), self.device.xp.float32
        )
        self.can_group = self.n_clusters >= _GROUPING_MIN_CLUSTERS
        self._arguments: dict[str, Any] = {
            "affine": affine,
            "points_ptr": self.points,
            "N_FEATURES": self.n_features,
            "USE_FLOAT64": self.use_float64,
        }

    def _filter(self, stale: RowList | None, bounds: Bounds, ambiguous: RowList) -> None:
        tile = get_tile_size("assign, few features")
        launch(
            filter_by_differences,
            triton.cdiv(self.n_samples, tile.block_m),
            num_warps=tile.num_warps,
            **self._arguments,
            problem=self.problem,
            stale=stale,
            bound_ptrs=bounds,
            ambiguous=ambiguous,
            BLOCK_M=tile.block_m,
        )

    def _filter_groups(self, n_programs: int, **arguments: Any) -> None:
        launch(
            filter_groups_by_differences, n_programs, num_warps=1, **self._arguments, **arguments
        )

    def _refine(self, ambiguous: RowList, bounds: Bounds) -> None:
        launch(
            refine_by_differences,
            min(triton.cdiv(self.n_samples, 64), 2 * _MAX_PROGRAMS),
            num_warps=1,
            **self._arguments,
            problem=self.problem,
            ambiguous=ambiguous,
            bound_ptrs=bounds,
            BLOCK_N=64,
        )


class _HalfCopy:
    """Freed with its source, such as when that batch leaves the device."""

    def __init__(self, rows: Array, affine: AffineTransform, use_float64: bool) -> None:
        self.use_float64 = use_float64
        self.transform = fit_half_transform(rows, affine)
        self.half_rows = convert_to_half(rows, self.transform, use_float64)
        # The callback must not keep this object alive.
        self_reference = weakref.ref(self)
        self.source = weakref.ref(rows, lambda _: vars(self_reference()).pop("half_rows"))


class _ProductSearch(_Search):
    def __init__(
        self, rows: Array, centers: Array, affine: AffineTransform, cache: dict[str, Any]
    ) -> None:
        super().__init__(rows, centers, affine, cache)
        self.transform, half_rows = self._get_half_rows()
        biases = self.device.empty(self.n_clusters, self.device.xp.float32)
        self.half_centers = HalfCenters(*allocate_half_rows(centers), biases)
        self.points = self.device.empty(centers.shape, self.device.xp.float32)
        self.can_group = affine.fits_float32
        self._is_wide = self.n_features > 128
        self._arguments: dict[str, Any] = {
            "half_ptrs": half_rows,
            "centers": self.half_centers,
            "transform": self.transform,
        }

    def _get_half_rows(self) -> tuple[HalfTransform, HalfRows]:
        rows = self.problem.rows
        copy = self.cache.get("half")
        if copy is None or copy.source() is not rows or copy.use_float64 != self.use_float64:
            copy = self.cache["half"] = _HalfCopy(rows, self.affine, self.use_float64)
        return copy.transform, copy.half_rows

    def _filter(self, stale: RowList | None, bounds: Bounds, ambiguous: RowList) -> None:
        config, options = self._get_config("assign, wide" if self._is_wide else "assign")
        launch(
            filter_by_products,
            triton.cdiv(self.n_samples, config.BLOCK_M),
            **options,
            **self._arguments,
            problem=self.problem,
            stale=stale,
            bound_ptrs=bounds,
            ambiguous=ambiguous,
            TILE=config,
        )

    def _filter_groups(self, n_programs: int, **arguments: Any) -> None:
        name = "assign, local, wide" if self._is_wide else "assign, local"
        tile = get_tile_size(name, 8 if self.use_float64 else 4)
        launch(
            filter_by_anchor,
            n_programs,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **arguments,
            half_ptrs=self._arguments["half_ptrs"],
            transform=self.transform,
            points_ptr=self.points,
            N_PADDED=count_padded_features(self.n_features),
            FILTER=make_filter_config(self.n_features, tile.block_k),
            BLOCK_N=tile.block_n,
        )

    def _refine(self, ambiguous: RowList, bounds: Bounds) -> None:
        config, options = self._get_config("assign, refine")
        n_programs = min(triton.cdiv(self.n_samples, config.BLOCK_M), _MAX_PROGRAMS)
        shape = (n_programs, MAX_CANDIDATES.value, config.BLOCK_M)
        launch(
            refine_by_products,
            n_programs,
            **options,
            **self._arguments,
            problem=self.problem,
            ambiguous=ambiguous,
            bound_ptrs=bounds,
            candidates_ptr=self.device.empty(shape, self.device.xp.int32),
            N_FEATURES=self.n_features,
            TILE=config._replace(BLOCK_N=32),
        )
