"""Update the nearest center of each sample after the centers move, with no synchronization.

    transform the centers
    if the job is large: list the samples whose bounds no longer prove their label
    filter those samples; the samples of a local cluster among nearby centers only
    refine the ambiguous samples' candidates in float64

Lists and their lengths stay on the device, so each kernel has a grid of a fixed size.
"""

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.memory import compute_block_size, fits_on_gpu
from gpucluster._arrays.threads import split_range
from gpucluster._distance.reductions import SUM_OF_SQUARES
from gpucluster._kernels.cuda.half import (
    MAX_HALF_FEATURES,
    count_padded_features,
)
from gpucluster._kernels.cuda.kmeans.differences import (
    MAX_FEATURES,
)
from gpucluster._kernels.cuda.kmeans.searches import make_search
from gpucluster._kernels.cuda.launcher import launch_together
from gpucluster._kernels.cuda.reductions import compute_paired_rdist
from gpucluster._kernels.interface import AffineTransform, AssignmentState, Bounds


def update_labels(
    rows: Array, centers: Array, previous_centers: Array | None, state: AssignmentState
) -> Array:
    n_samples, n_features = rows.shape
    if n_features > MAX_HALF_FEATURES:
        return None
    device = get_device(rows)
    copy_bytes = 2 * count_padded_features(n_features) + 12
    if (
        n_features <= MAX_FEATURES.value
        or "half" in state.cache
        or fits_on_gpu(n_samples * copy_bytes, device)
    ):
        blocks = [(rows, state)]
    else:  # convert a block at a time, in every call
        blocks = [
            (
                rows[start:stop],
                state._replace(bounds=Bounds(*(b[start:stop] for b in state.bounds)), cache={}),
            )
            for start, stop in split_range(
                n_samples, max(compute_block_size(copy_bytes, device) // 4 * 4, 256)
            )
        ]
    for block, block_state in blocks:
        try:
            with launch_together():
                search = make_search(block, centers, block_state.affine, block_state.cache)
                search.update(block_state.bounds, previous_centers)
        except BaseException:
            block_state.cache.clear()  # its arrays may be unwritten
            raise
        if block is not rows:
            block_state.cache.clear()
    return state.bounds.labels


def find_two_nearest(rows: Array, centers: Array, affine: AffineTransform) -> list[Array] | None:
    if rows.shape[1] > MAX_HALF_FEATURES:
        return None
    device = get_device(rows)
    xp = device.xp
    upper, lower = (device.empty(rows.shape[0], xp.float32) for _ in range(2))
    first, second = (device.empty(rows.shape[0], xp.int32) for _ in range(2))
    with launch_together():
        search = make_search(rows, centers, affine, {})
        search.update(Bounds(first, upper, lower), None)
        search.find_other_nearest(Bounds(second, upper, lower), excluded=first)
        rdists = [
            compute_paired_rdist(rows, None, centers, labels, SUM_OF_SQUARES)
            for labels in (first, second)
        ]
    return [first, second, *rdists]
