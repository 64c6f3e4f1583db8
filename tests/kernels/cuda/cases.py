"""Small inputs for each primitive, to compare a tuned backend with the portable one."""

from typing import Any, NamedTuple

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.devices import HOST, Device, to_host
from gpucluster._arrays.ops import compute_prefix_sum
from gpucluster._arrays.sums import FixedPoint
from gpucluster._distance.reductions import (
    SUM_OF_SQUARES,
    MaxAbsolute,
    MismatchCount,
    Reduction,
    ScaledNorm,
    SumOfAbsolutes,
    SumOfPowers,
)
from gpucluster._kernels import portable
from gpucluster._kernels.interface import (
    LEAF_SIZE,
    MATRIX_TOLERANCE,
    MAX_TREE_FEATURES,
    AffineTransform,
    Bounds,
    Cells,
    CenterShifts,
    Metadata,
    Queries,
    ScoreMode,
    Targets,
    Tree,
    get_triangle_exponent,
)


class Case(NamedTuple):
    """The parameters that select a code path of a primitive."""

    dtype: str
    n_features: int
    reduction: Reduction = SUM_OF_SQUARES
    score_mode: ScoreMode = ScoreMode.NONE
    has_labels: bool = False
    has_weights: bool = False
    k: int = 1  # only `find_k_nearest` uses it


def assert_matches_portable(backend: Any, primitive: str, case: Case, device: Device) -> None:
    run_case = RUNNERS[primitive]
    outputs = zip(run_case(backend, case, device), run_case(portable, case, HOST), strict=True)
    for actual, expected in outputs:
        rtol = 1e-12 if isinstance(case.reduction, SumOfPowers | ScaledNorm) else 0
        if primitive == "fill_distance_matrix":
            rtol = 2 * MATRIX_TOLERANCE[expected.itemsize]
        assert actual.shape == expected.shape, (primitive, case)
        np.testing.assert_allclose(
            to_host(actual), expected, rtol, equal_nan=False, err_msg=f"{primitive}, {case}"
        )


def _make_samples(case: Case, n_samples: int, seed: int, device: Device) -> Array:
    """Return two distant clusters. A third of the samples are integers, for duplicates and ties."""
    X = np.random.default_rng(seed).normal(size=(n_samples, case.n_features))
    X[::3] = np.round(X[::3])
    X[1::2] += 100
    X[:4] = np.array([[0], [0], [1], [100]])
    return device.put(X.astype(case.dtype))


def _make_affine(case: Case, device: Device) -> AffineTransform:
    return AffineTransform(device.put(np.full(case.n_features, 0.5)), 2.0**33)


def _run_paired_rdist(backend: Any, case: Case, device: Device) -> list[Array]:
    X = _make_samples(case, 70, 0, device)
    Y = _make_samples(case, 9, 1, device)
    y_indices = device.arange(70) % 9
    return [
        backend.compute_paired_rdist(X, x_indices, Y, y_indices, case.reduction)
        for x_indices in (None, device.arange(69, -1, -1))
    ]


def _run_distance_matrix(backend: Any, case: Case, device: Device) -> list[Array]:
    X = _make_samples(case, 70, 0, device)
    Y = _make_samples(case, 67, 1, device)
    Y[64:, :] -= 300  # one tile is far from all of X, so that it has no cancellation
    root = case.reduction == SUM_OF_SQUARES
    outputs = [device.empty((70, 67), X.dtype) for _ in range(1 if case.dtype == "float32" else 2)]
    for out, affine in zip(outputs, (_make_affine(case, device), None), strict=False):
        backend.fill_distance_matrix(X, Y, case.reduction, affine, root, 0.5, out)
    return outputs


def _run_update_assignments(backend: Any, case: Case, device: Device) -> list[Array]:
    n_clusters = 270 if case.n_features < 9 else 70
    affine = _make_affine(case, device)
    X = _make_samples(case, 140, 0, device)
    old_centers = _make_samples(case, n_clusters, 1, HOST)
    centers = np.round(old_centers * 4) / 4
    bounds = Bounds(*(device.put(np.zeros(140, dtype)) for dtype in ("i4", "f4", "f4")))
    backend.update_assignments(X, device.put(old_centers), affine, bounds, None)
    old_labels = np.array(to_host(bounds.labels))
    max_shift = 1.01 * affine.scale * np.linalg.norm(centers - old_centers, axis=1).max()
    distances = np.empty((n_clusters, n_clusters))
    portable.fill_distance_matrix(
        centers,
        centers,
        SUM_OF_SQUARES,
        _make_affine(case, HOST),
        True,
        0.995 * affine.scale,
        distances,
    )
    # Three upper bounds on the shifts, and two trivial lower bounds on the center distances.
    fields = [np.full(n_clusters, value) for value in (max_shift, max_shift, max_shift, 0, 0)]
    shifts = CenterShifts(*(device.put(field.astype(np.float32)) for field in (*fields, distances)))
    backend.update_assignments(X, device.put(centers), affine, bounds, shifts)
    return [old_labels, bounds.labels]


def _run_sum_by_label(backend: Any, case: Case, device: Device) -> list[Array]:
    X = _make_samples(case, 70, 0, device)
    fixed_point = FixedPoint.for_range(70, 110.0, 2.0, 1e-3)
    labels, previous_labels = (device.put((np.arange(70) % n).astype(np.int32)) for n in (5, 3))
    weights = device.put(np.linspace(0, 2, 70))
    return [
        backend.sum_by_label(X, None, labels, None, fixed_point, 5),
        backend.sum_by_label(X, weights, labels, previous_labels, fixed_point, 5),
    ]


def _make_search(backend: Any, case: Case, device: Device) -> tuple[Queries, Targets]:
    """Return 40 queries and 64 targets, which form four leaves of a tree or four cells."""
    rows = _make_samples(case, 64, 0, HOST)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    leaves = rows.reshape(4, LEAF_SIZE, -1)
    queries = _make_samples(case, 40, 1, HOST)
    # The leaves that each cell or node contains.
    leaf_slices = [slice(i, i + 1) for i in range(4)]
    if case.n_features <= MAX_TREE_FEATURES:
        leaf_slices = [slice(4), slice(4), slice(2), slice(2, 4), *leaf_slices]
        boxes = [
            [leaves[leaf_slice].min(axis=(0, 1)), leaves[leaf_slice].max(axis=(0, 1))]
            for leaf_slice in leaf_slices
        ]
        # Only the CUDA backend accepts float32 boxes.
        boxes = np.array(boxes, case.dtype if backend.NAME == "cuda" else float)
        blocks = Tree(device.put(rows), device.put(boxes))
    else:
        centers = leaves[:, 0].copy()
        cell_ids = np.arange(64) // LEAF_SIZE
        rdists = portable.compute_paired_rdist(rows, None, centers, cell_ids, case.reduction)
        radii = 1.001 * rdists.reshape(4, -1).max(axis=1) ** get_triangle_exponent(case.reduction)
        arrays = map(device.put, (rows, np.arange(0, 65, LEAF_SIZE), centers, radii))
        blocks = Cells(*arrays, _make_affine(case, device), {})
    keys = np.arange(64)
    labels = keys // 20
    penalties = np.linspace(1, 3, 64) * (-1 if case.score_mode == ScoreMode.QUOTIENT else 1)
    block_keys, block_labels, block_penalties = (
        np.array([values.reshape(4, -1)[leaf_slice].min() for leaf_slice in leaf_slices])
        for values in (keys, labels, penalties)
    )
    block_labels[[np.ptp(labels.reshape(4, -1)[leaf_slice]) > 0 for leaf_slice in leaf_slices]] = -1

    def make_metadata(keys: Array, labels: Array, penalties: Array) -> Metadata:
        return Metadata(
            keys=device.put(keys),
            labels=device.put(labels) if case.has_labels else None,
            penalties=device.put(penalties) if case.score_mode else None,
        )

    query_metadata = make_metadata(keys[:40][::-1].copy(), labels[:40], penalties[:40])
    rdists = portable.compute_paired_rdist(queries, None, rows, keys[:40] % 8, case.reduction)
    return (
        Queries(
            rows=device.put(queries),
            limits=device.put(np.full(40, np.median(rdists[::2]) * 1.01 + 3.0)),
            labels=query_metadata.labels,
            penalties=query_metadata.penalties,
            assigned_cells=device.put(keys[:40] % 2),
            output_indices=query_metadata.keys,
        ),
        Targets(
            blocks=blocks,
            reduction=case.reduction,
            score_mode=case.score_mode,
            row_metadata=make_metadata(keys, labels, penalties),
            block_metadata=make_metadata(block_keys, block_labels, block_penalties),
        ),
    )


def _run_k_nearest(backend: Any, case: Case, device: Device) -> list[Array]:
    return list(backend.find_k_nearest(*_make_search(backend, case, device), case.k))


def _run_count_within(backend: Any, case: Case, device: Device) -> list[Array]:
    cumulative_weights = device.arange(65) ** 2 if case.has_weights else None
    max_count = 300 if case.has_weights else 20
    return [
        backend.count_within(*_make_search(backend, case, device), cumulative_weights, max_count)
    ]


def _run_list_within(backend: Any, case: Case, device: Device) -> list[Array]:
    counts = portable.count_within(*_make_search(portable, case, HOST), None, 64)
    offsets = device.put(compute_prefix_sum(counts))
    return list(backend.list_within(*_make_search(backend, case, device), offsets, True))


RUNNERS = {
    "compute_paired_rdist": _run_paired_rdist,
    "fill_distance_matrix": _run_distance_matrix,
    "update_assignments": _run_update_assignments,
    "sum_by_label": _run_sum_by_label,
    "find_k_nearest": _run_k_nearest,
    "count_within": _run_count_within,
    "list_within": _run_list_within,
}


# The CUDA backend fuses the step around `update_assignments`.
CUDA_PRIMITIVES = [name for name in RUNNERS if name != "update_assignments"]


def list_cases(primitive: str, is_quick: bool = False) -> list[Case]:
    """Return cases with 3 and 72 features and, unless `is_quick`, one for each other code path."""
    cases = [Case("float32", 3, k=10), Case("float32", 72, k=5)]
    if is_quick or primitive == "list_within":
        return cases
    if primitive == "count_within":
        return [*cases, cases[0]._replace(has_weights=True)]
    float64_cases = [case._replace(dtype="float64") for case in cases]
    reductions = [
        SumOfAbsolutes(),
        SumOfPowers(1.5),
        SumOfPowers(1.7),
        ScaledNorm(-40.0),
        MaxAbsolute(),
        MismatchCount(),
    ]
    reduction_cases = [
        cases[i % 2]._replace(reduction=reduction) for i, reduction in enumerate(reductions)
    ]
    if primitive == "find_k_nearest":
        penalty_cases = [
            float64_cases[i % 2]._replace(score_mode=score_mode, has_labels=True, k=1)
            for i, score_mode in enumerate([ScoreMode.MAXIMUM, ScoreMode.QUOTIENT, ScoreMode.SUM])
        ]
        return cases + penalty_cases + reduction_cases
    takes_reduction = primitive in ("compute_paired_rdist", "fill_distance_matrix")
    return cases + float64_cases + (reduction_cases if takes_reduction else [])
