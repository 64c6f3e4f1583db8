"""Selecting the number of clusters for k-means."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from tqdm import tqdm

from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Choice, Integer
from gpucluster._arrays.devices import to_host
from gpucluster._arrays.inputs import as_array, read_samples
from gpucluster._distance.registry import get_metric
from gpucluster._estimator.call import define_function, open_call
from gpucluster._estimator.costs import estimate_matrix_cost
from gpucluster._estimator.parameters import (
    PYTHON_ONLY,
    DeviceName,
    RandomState,
    Verbose,
    make_generator,
)
from gpucluster._kernels.selection import Cost
from gpucluster.cluster._centroid._kmeans import KMeans
from gpucluster.cluster._centroid._lloyd import estimate_lloyd_cost
from gpucluster.metrics._dispersion import calinski_harabasz_score, davies_bouldin_score
from gpucluster.metrics._silhouette import draw_subsample, silhouette_score, take_subsample


@dataclass
class KSelection:
    """The result of `choose_k`. Each score is a list with an entry for each of `ks`."""

    best_k: int
    ks: list[int]
    inertia: list[float]
    silhouette: list[float]
    calinski_harabasz: list[float]
    davies_bouldin: list[float]
    # The size of the subsample for the silhouettes; None if they are exact.
    silhouette_sample_size: int | None
    model: KMeans = field(repr=False)


@define_function
def choose_k(
    X: Annotated[Any, "The samples."],
    ks: Annotated[
        Iterable[int],
        PYTHON_ONLY,
        "The numbers of clusters to try. Those not below n_samples are skipped.",
    ] = range(2, 11),
    *,
    metric: Annotated[
        str,
        Choice("euclidean", "cosine"),
        "With 'cosine', the other scores are of the normalized samples.",
    ] = "euclidean",
    sample_size: Annotated[
        int | None,
        Integer(3),
        "With more samples than this, every silhouette is of one random subsample of this size, "
        "plus a sample from each cluster that it misses.",
    ] = 20_000,
    random_state: RandomState = None,
    verbose: Verbose = 0,
    device: DeviceName = "auto",
) -> KSelection:
    """Fit k-means for each k, and select the k of highest silhouette.

    Examples
    --------
    >>> from gpucluster.cluster import choose_k
    >>> X = [[0], [1], [10], [11], [20], [21]]
    >>> choose_k(X, [2, 3, 4], random_state=0).best_k
    3
    """
    ks = [Integer(2).check("each of ks", k) for k in ks]
    samples = read_samples(X, sparse=True)
    n_samples = samples.shape[0]
    seed = int(make_generator(random_state).integers(2**31))
    if not (valid_ks := [k for k in ks if k < n_samples]):
        raise ValueError(f"ks must include a value below n_samples={n_samples}; got {ks}.")
    sample_size = sample_size if sample_size is not None and sample_size < n_samples else None

    def estimate_cost(samples: Array) -> Cost:
        n_scored = sample_size or n_samples
        silhouette_cost = estimate_matrix_cost(n_scored, (n_scored, samples.shape[1]), metric)
        fit_cost = estimate_lloyd_cost(samples, max(valid_ks), 20)
        return max(silhouette_cost, fit_cost, key=lambda cost: cost.portable_operations).scale(
            len(valid_ks)
        )

    scores: list[tuple[float, ...]] = []
    with open_call(X, lambda _: samples, device, estimate_cost):
        rows = samples if metric == "euclidean" else get_metric(metric).transform(samples)
        for k in tqdm(valid_ks, "choose_k", leave=False) if verbose else valid_ks:
            model = KMeans(k, metric=metric, random_state=seed, device=device).fit(X)
            subsample = (samples, model.labels_)
            if sample_size is not None:
                indices = _add_missing_clusters(
                    draw_subsample(n_samples, sample_size, seed), model.labels_
                )
                subsample = take_subsample(samples, model.labels_, indices, metric)
            silhouette = silhouette_score(*subsample, metric=metric, device=device)
            if all(silhouette > earlier[1] for earlier in scores):
                best_model = model
            variance_scores = (
                score(rows, model.labels_, device=device)
                for score in (calinski_harabasz_score, davies_bouldin_score)
            )
            scores.append((model.inertia_, silhouette, *variance_scores))
    inertia, silhouettes, calinski_harabasz, davies_bouldin = map(list, zip(*scores, strict=True))
    return KSelection(
        best_model.n_clusters,
        valid_ks,
        inertia,
        silhouettes,
        calinski_harabasz,
        davies_bouldin,
        sample_size,
        best_model,
    )


def _add_missing_clusters(indices: Array, labels: Any) -> Array:
    """Add the first sample of each cluster that `indices` miss."""
    labels = to_host(as_array(labels, "labels"))
    missed = np.flatnonzero(~np.isin(labels, labels[indices]))
    return np.union1d(indices, missed[np.unique(labels[missed], return_index=True)[1]])
