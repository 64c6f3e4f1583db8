"""The distance matrix between two sets of samples."""

import functools
from typing import Annotated, Any

from gpucluster._arrays import Array
from gpucluster._arrays.devices import get_device
from gpucluster._arrays.inputs import check_max_abs, get_float_name, read_samples
from gpucluster._arrays.sparse import as_sparse, is_sparse
from gpucluster._distance.registry import METRIC_NAMES, resolve_metric
from gpucluster._estimator.call import define_function, open_call
from gpucluster._estimator.costs import estimate_matrix_cost, require_matrix_memory
from gpucluster._estimator.parameters import DeviceName, Ignored, MetricName
from gpucluster._kernels.selection import Cost, get_backend
from gpucluster._search.affine import fit_affine_transform
from gpucluster._search.matrix import compute_distance_matrix

__all__ = ["METRIC_NAMES", "pairwise_distances"]


@define_function
def pairwise_distances(
    X: Annotated[
        Any,
        "Samples of shape (n_samples_X, n_features). For 'hamming_count', also equally long "
        "strings. For 'euclidean', 'sqeuclidean' and 'cosine', also a sparse matrix.",
    ],
    Y: Annotated[Any, "Samples of shape (n_samples_Y, n_features). None is X."] = None,
    metric: MetricName = "euclidean",
    *,
    device: DeviceName = "auto",
    n_jobs: Ignored = None,
    **params: Annotated[
        Any, "The metric's p, V or VI. V and VI are estimated from X and Y if not given."
    ],
) -> Any:
    """Return the distance from each sample of `X` to each sample of `Y`.

    Returns
    -------
    array of shape (n_samples_X, n_samples_Y), of the same kind as `X`
        Float32 within 1e-4 relative if both inputs are float16 or float32; otherwise float64
        within 1e-12.

    Examples
    --------
    >>> from gpucluster.metrics import pairwise_distances
    >>> pairwise_distances([[0, 0], [3, 4]]).tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    >>> pairwise_distances(["1111"], ["1001"], "hamming_count").tolist()
    [[2.0]]
    """
    read = functools.partial(read_samples, metric=metric, sparse=True)
    others = [] if Y is None or Y is X else [read(Y, "Y")]

    def estimate_cost(samples: Array) -> Cost:
        shape = (others[0] if others else samples).shape
        cost = estimate_matrix_cost(samples.shape[0], shape, metric)
        # The matrix has to return to the host, which costs about what 40 features cost the CPU.
        return cost._replace(operations=cost.operations - 40 * samples.shape[0] * shape[0])

    with open_call(X, read, device, estimate_cost) as call:
        arrays = [call.samples, *others]
        if (n_features := arrays[0].shape[1]) != arrays[-1].shape[1]:
            raise ValueError(f"X has {n_features} features, but Y has {arrays[-1].shape[1]}.")
        dtype_name = get_float_name(*arrays)
        for holder in {call.device, get_device(call.samples)}:
            require_matrix_memory((arrays[0].shape[0], arrays[-1].shape[0]), dtype_name, holder)
        arrays = list(map(call.device.put, arrays))
        max_abs = max(map(check_max_abs, arrays, "XY"))
        fitted = resolve_metric(metric, params, *arrays).adapt_to_range(max_abs, *arrays)
        arrays = list(map(fitted.transform, arrays))
        left = as_sparse(arrays[0]) if is_sparse(arrays[-1]) else arrays[0]
        affine = None
        if not is_sparse(left):
            max_abs = fitted.bound_max_abs(max_abs) or max(map(check_max_abs, arrays))
            affine = fit_affine_transform(arrays[-1], max_abs)
        backend = get_backend(call.device, fitted.reduction, is_sparse=is_sparse(left))
        dtype = getattr(call.device.xp, dtype_name)
        return call.convert_output(
            compute_distance_matrix(left, arrays[-1], fitted, backend, dtype, affine)
        )
