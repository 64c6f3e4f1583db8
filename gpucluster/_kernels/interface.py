"""The arguments of the primitives, and the rounding guarantees that all backends rely on.

The *exact rdist* of two rows is computed in float64 without fused multiply-adds. Feature j is
accumulated into lane j mod `EXACT_LANES`, and the lanes are then combined from first to last.
Integer and half-integer powers up to 16 are repeated products. So every backend returns the same
bits and makes the same decisions. Other powers, and `ScaledNorm`, use each library's `pow`.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from gpucluster._arrays import Array
from gpucluster._arrays.sums import FixedPoint
from gpucluster._distance.reductions import MismatchCount, Reduction, ScaledNorm, SumOfPowers

EXACT_LANES = 8

# Unit roundoffs.
FLOAT32_ROUNDOFF = 2.0**-24
FLOAT64_ROUNDOFF = 2.0**-53

# After an `AffineTransform`, a distance below this may have underflowed in float32.
MIN_FILTER_DISTANCE = 2.0**-56

# Exceeds every distance after an `AffineTransform`, yet adding to it does not overflow float32.
MAX_FILTER_DISTANCE = 2.0**100

# Maximum relative error of a distance matrix, by bytes per entry.
MATRIX_TOLERANCE = {4: 9e-5, 8: 5e-13}


class KernelBuildError(RuntimeError):
    """A kernel failed to compile or to load."""


class AffineTransform(NamedTuple):
    """Filters compute on `(row - origin) * scale`, which is centered and far from overflow."""

    origin: Array
    scale: float

    @property
    def fits_float32(self) -> bool:
        """Whether float32 can represent `scale`, and the unscaled differences of rows."""
        return 2.0**-80 < self.scale < 2.0**100


class Bounds(NamedTuple):
    """Each row's nearest center, with float32 bounds on distances after an `AffineTransform`."""

    labels: Array
    upper: Array  # on the distance to that center
    lower: Array  # on the distance to any other center


# A center's neighbors are the centers that could take over one of its rows: those within this many
# times its cluster's radius, which is estimated from a sample.
NEIGHBOR_RADIUS_RATIO = 2.5


class CenterShifts(NamedTuple):
    """How far each center moved since `Bounds` were set, in the same units and dtype.

    Each center has a set of neighboring centers. Any choice of that set is valid.
    """

    center_shift: Array  # upper bound on this center's shift
    max_other_shift: Array  # upper bound on any other center's shift
    max_neighbor_shift: Array  # upper bound on any neighbor's shift
    non_neighbor_bound: Array  # lower bound on the distance to any center that is not a neighbor
    min_center_distance: Array  # lower bound on the distance to any other center
    # (n_centers, n_centers): lower bounds on the distances between centers, within 1% of them.
    center_distances: Array | None


class AssignmentState(NamedTuple):
    """What is kept about the same rows from one set of centers to the next."""

    affine: AffineTransform
    bounds: Bounds
    backend: "Backend"
    cache: dict[str, Any]  # for arrays that a backend derives from the rows


class WeightedRows(NamedTuple):
    rows: Array
    weights: Array | None
    fixed_point: FixedPoint


def bound_sum_error(n_terms: int, roundoff: float = FLOAT32_ROUNDOFF) -> float:
    """Bound the relative error of a sum of `n_terms` terms, plus 8 other roundings."""
    first_order_error = (n_terms + 8) * roundoff
    return first_order_error / (1 - first_order_error) if first_order_error < 0.05 else 1e3


def bound_rdist_error(n_features: int, reduction: Reduction, roundoff: float) -> float:
    """Bound the relative error of an rdist that is reduced from differences in any order."""
    if isinstance(reduction, MismatchCount) and n_features * roundoff < 1:
        return 0.0
    if isinstance(reduction, ScaledNorm):
        return bound_sum_error(8 * n_features, roundoff)
    n_power_roundings = math.ceil(4 * reduction.p) if isinstance(reduction, SumOfPowers) else 0
    return bound_sum_error(n_features + n_power_roundings, roundoff)


# Searches. The target rows are sorted into blocks of nearby rows: a `Tree` or `Cells`.

LEAF_SIZE = 16
MAX_TREE_FEATURES = 6

# Greater than every valid key. A backend may store keys and labels as float64.
NO_KEY = 2**53


class Curve(NamedTuple):
    """A Hilbert curve through the cube in which `(row - origin) * scale` is from 0 to 1."""

    origin: Array
    scale: float
    leaf_keys: Array  # int64: the Hilbert key of each leaf's first row


class Tree(NamedTuple):
    """A complete binary tree whose leaves are segments of `LEAF_SIZE` rows, for few features.

    Node 1 is the root, node i has children 2i and 2i + 1, and the second half of the nodes are
    leaves. Nodes past the last row have the key `NO_KEY`.
    """

    rows: Array
    boxes: Array  # (n_nodes, 2, n_features): the minimum and maximum of each feature
    # Only with a curve may siblings overlap, or boxes be float32.
    curve: Curve | None = None


def count_leaves(n_samples: int, leaf_size: int) -> int:
    """Return the number of leaves, rounded up to a power of two."""
    return 1 << (-(-n_samples // leaf_size) - 1).bit_length()


class Cells(NamedTuple):
    """Segments of rows, each with a bounding ball. Keys must ascend within a cell."""

    rows: Array
    starts: Array  # (n_cells + 1,) int64
    centers: Array
    radii: Array  # float64: rdist ** get_triangle_exponent(reduction)
    affine: AffineTransform | None  # None if sums of squares must not be filtered in float32
    cache: dict[str, Any]  # for tables that a backend derives from the cells


def get_triangle_exponent(reduction: Reduction) -> float:
    """Return the power of rdist that obeys the triangle inequality."""
    return 1 / reduction.p if 1 < reduction.p < math.inf else 1.0


class ScoreMode(IntEnum):
    """How a pair's *score* combines its rdist with its rows' penalties, a and b.

    Every score is non-decreasing in each penalty.
    """

    NONE = 0  # rdist
    MAXIMUM = 1  # max(rdist, a, b)
    SUM = 2  # rdist + (a + b)
    QUOTIENT = 3  # rdist / -(a + b), for negative penalties


class Metadata(NamedTuple):
    """The attributes of each row, or of each block, other than coordinates.

    A block has its rows' minimum key and minimum penalty, and their common label or else -1.
    """

    keys: Array  # int64: results identify a row by its key, and ties go to the lowest
    labels: Array | None  # int64: a query skips the rows that have its label
    penalties: Array | None  # float64


class Targets(NamedTuple):
    """The rows to search among."""

    blocks: Tree | Cells
    reduction: Reduction
    score_mode: ScoreMode
    row_metadata: Metadata
    block_metadata: Metadata


class Queries(NamedTuple):
    """The rows to search around, sorted so that nearby rows are adjacent."""

    rows: Array
    limits: Array  # float64: the maximum score of a result
    labels: Array | None
    penalties: Array | None
    assigned_cells: Array | None  # int64: a cell or leaf near each query, which is searched first
    output_indices: Array  # int64: the index at which each query's result is written


class Backend(Protocol):
    """The primitives. The functions of `portable` document them."""

    NAME: str

    def compute_paired_rdist(
        self, X: Array, x_indices: Array | None, Y: Array, y_indices: Array, reduction: Reduction, /
    ) -> Array: ...

    def fill_distance_matrix(
        self,
        X: Array,
        Y: Array,
        reduction: Reduction,
        affine: AffineTransform | None,
        root: bool,
        factor: float,
        out: Array,
        /,
    ) -> None: ...

    def update_assignments(
        self,
        X: Array,
        centers: Array,
        affine: AffineTransform,
        bounds: Bounds,
        shifts: CenterShifts | None,
        /,
    ) -> None: ...

    def sum_by_label(
        self,
        X: Array,
        weights: Array | None,
        labels: Array,
        previous_labels: Array | None,
        fixed_point: FixedPoint,
        n_labels: int,
        /,
    ) -> Array: ...

    def find_k_nearest(
        self, queries: Queries, targets: Targets, k: int, /
    ) -> tuple[Array, Array]: ...

    def count_within(
        self,
        queries: Queries,
        targets: Targets,
        cumulative_weights: Array | None,
        max_count: int,
        /,
    ) -> Array: ...

    def list_within(
        self, queries: Queries, targets: Targets, offsets: Array, is_sorted: bool, /
    ) -> tuple[Array, Array]: ...
