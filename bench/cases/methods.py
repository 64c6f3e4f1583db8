"""Benchmarks of the public methods and input types that only the sweep covers."""

import importlib
import warnings
from functools import partial

import numpy as np

from bench.benchmark import (
    LIBRARY,
    Benchmark,
    bind_setup,
    compare_costs,
    compare_partitions,
    compare_values,
    format_count,
    format_shape,
    make_sklearn_benchmark,
    to_numpy,
)
from bench.cases.others import setup_default_kmeans
from bench.datasets import make_samples, make_text


def _compare_labels(actual, expected):
    mismatch_rate = np.mean(actual != expected)
    return bool(mismatch_rate < 1e-3), f"{mismatch_rate:.2%} of labels differ"


def _make_unlabeled(n_samples, n_features, **options):
    return {"X": make_samples(n_samples, n_features, **options)}


def _make_labeled(n_samples, n_features, dtype="float32", dataframe_library=None):
    X = make_samples(n_samples, n_features, dtype=dtype, n_centers=10)
    if dataframe_library is None:
        return {"X": X, "y": (X[:, :3] > 0).sum(axis=1)}
    columns = {f"x{j}": column for j, column in enumerate(X.T)}
    dataframe = importlib.import_module(dataframe_library).DataFrame(columns)
    return {"X": dataframe, "y": np.where(X[:, 0] > 0, "yes", "no")}


def _make_reference_benchmark(attribute, description, make_data, job, run_reference, compare):
    """Return a benchmark of `gpucluster.<attribute>`, which no other library implements.

    `job(api, data, device)` receives that attribute as `api`. The baseline,
    `run_reference(**data)`, is what a user would write with NumPy and scikit-learn.
    """

    setup = bind_setup(
        f"{LIBRARY}:{attribute}", lambda api, data, device: partial(job, api, data, device)
    )
    baselines = {"NumPy + scikit-learn": lambda data: partial(run_reference, **data)}
    return Benchmark(f"{attribute}, {description}", make_data, setup, baselines, compare)


def make_classifier(name, n_samples, n_features, dataframe_library=None, **parameters):
    def setup_estimator(estimator_class, data, **options):
        return lambda: estimator_class(**parameters, **options).fit(**data).predict(data["X"])

    qualifiers = "".join(f" {word}" for word in (dataframe_library, *parameters.values()) if word)
    return make_sklearn_benchmark(
        name=f"{name}, fit and predict, {format_shape(n_samples, n_features)}{qualifiers}",
        make_data=partial(_make_labeled, n_samples, n_features, "float64", dataframe_library),
        setup=setup_estimator,
        sklearn_path=f"neighbors:{name}",
        compare=_compare_labels,
    )


def make_mean_distance(n_samples, n_features):
    def run_reference(X, y):
        from sklearn.metrics import pairwise_distances_chunked

        weights = (np.eye(y.max() + 1) / np.bincount(y))[y].astype(X.dtype)
        mean_distances = pairwise_distances_chunked(X, reduce_func=lambda block, _: block @ weights)
        return np.vstack(list(mean_distances)).argmin(axis=1)

    return _make_reference_benchmark(
        attribute="MeanDistanceClassifier",
        description=f"fit and predict, {format_shape(n_samples, n_features)}",
        make_data=partial(_make_labeled, n_samples, n_features),
        job=lambda api, data, device: api(device=device).fit(**data).predict(data["X"]),
        run_reference=run_reference,
        compare=_compare_labels,
    )


def make_prototype(n_samples, n_features, k):
    def compute_error_rate(estimator_class, data, device):
        return 1 - estimator_class(k, random_state=0, device=device).fit(**data).score(**data)

    def run_reference(X, y):
        from sklearn.cluster import KMeans
        from sklearn.metrics import pairwise_distances_argmin

        models = [KMeans(k, random_state=0).fit(X[y == label]) for label in np.unique(y)]
        prototypes = np.vstack([model.cluster_centers_ for model in models])
        return np.mean(pairwise_distances_argmin(X, prototypes) // k != y)

    return _make_reference_benchmark(
        attribute="PrototypeClassifier",
        description=f"fit and predict, {format_shape(n_samples, n_features)}, {k} a class",
        make_data=partial(_make_labeled, n_samples, n_features),
        job=compute_error_rate,
        run_reference=run_reference,
        compare=partial(compare_costs, cost_name="errors", rtol=0.1),
    )


def make_leader(n_samples, n_features, threshold):
    def run_reference(X):
        centers = np.zeros(X.shape)
        cluster_sizes = np.zeros(n_samples)
        labels = []
        n_clusters = 0
        for sample in X:
            # The appended entry stands for a new cluster.
            rdist = np.append(((centers[:n_clusters] - sample) ** 2).sum(axis=1), threshold**2)
            label = rdist.argmin()
            labels.append(label)
            n_clusters += label == n_clusters
            cluster_sizes[label] += 1
            centers[label] += (sample - centers[label]) / cluster_sizes[label]
        return labels

    return _make_reference_benchmark(
        attribute="LeaderClustering",
        description=f"{format_shape(n_samples, n_features)}, threshold {threshold}",
        make_data=partial(_make_unlabeled, n_samples, n_features),
        job=lambda api, data, device: api(threshold, device=device).fit_predict(data["X"]),
        run_reference=run_reference,
        compare=_compare_labels,
    )


def make_max_min(n_samples, n_features, theta):
    def run_reference(X):
        squared_norms = np.einsum("ij,ij->i", X, X)
        min_rdist = squared_norms - 2 * (X @ X[0]) + squared_norms[0]
        labels = np.zeros(n_samples, int)
        threshold = theta**2 * min_rdist.max()
        n_clusters = 1
        while min_rdist[i := min_rdist.argmax()] > threshold:
            rdist = squared_norms - 2 * (X @ X[i]) + squared_norms[i]
            labels[rdist < min_rdist] = n_clusters
            n_clusters += 1
            np.minimum(min_rdist, rdist, out=min_rdist)
        return labels

    return _make_reference_benchmark(
        attribute="MaxMinClustering",
        description=f"{format_shape(n_samples, n_features)}, theta {theta}",
        make_data=partial(_make_unlabeled, n_samples, n_features),
        job=lambda api, data, device: api(theta, device=device).fit_predict(data["X"]),
        run_reference=run_reference,
        compare=_compare_labels,
    )


def make_choose_k(n_samples, n_features):
    def run_reference(X):
        from sklearn import cluster, metrics

        silhouettes = []
        for k in range(2, 11):
            labels = cluster.KMeans(k, random_state=0).fit_predict(X)
            # choose_k computes these two scores as well.
            metrics.calinski_harabasz_score(X, labels)
            metrics.davies_bouldin_score(X, labels)
            silhouettes.append(metrics.silhouette_score(X, labels))
        return 2 + np.argmax(silhouettes)

    return _make_reference_benchmark(
        attribute="choose_k",
        description=f"{format_shape(n_samples, n_features)}, k from 2 to 10",
        make_data=partial(_make_unlabeled, n_samples, n_features, n_centers=6),
        job=lambda api, data, device: api(data["X"], random_state=0, device=device).best_k,
        run_reference=run_reference,
        compare=lambda actual, expected: (bool(actual == expected), f"k = {expected} vs. {actual}"),
    )


def make_bisecting(n_samples, n_features, k):
    def setup_gpucluster(data, device):
        from gpucluster import DivisiveClustering

        model = DivisiveClustering(k, method="bisecting", random_state=0, device=device)
        return lambda: model.fit_predict(data["X"])

    def setup_sklearn(data):
        from sklearn.cluster import BisectingKMeans

        return lambda: BisectingKMeans(k, random_state=0).fit(data["X"]).labels_

    def compute_inertia(labels, data):
        clusters = (data["X"][to_numpy(labels) == label].astype(float) for label in range(k))
        return sum(len(cluster) * cluster.var(axis=0).sum() for cluster in clusters)

    return Benchmark(
        name=f"bisecting k-means, {format_shape(n_samples, n_features)}, k = {k}",
        make_data=partial(_make_unlabeled, n_samples, n_features),
        setup=setup_gpucluster,
        baselines={"scikit-learn": setup_sklearn},
        compare=partial(compare_costs, cost_name="inertia", rtol=0.05),
        summarize=compute_inertia,
    )


def make_radius_graph(n_samples, n_features, radius):
    def setup_estimator(estimator_class, data, **options):
        model = estimator_class(radius=radius, **options)
        return lambda: model.fit(data["X"]).radius_neighbors_graph(mode="distance").nnz

    return make_sklearn_benchmark(
        name=f"radius graph, {format_shape(n_samples, n_features)}, radius {radius}",
        make_data=partial(_make_unlabeled, n_samples, n_features),
        setup=setup_estimator,
        sklearn_path="neighbors:NearestNeighbors",
        compare=partial(compare_values, rtol=1e-5),
    )


def make_metric_knn(metric, n_samples, n_features, n_queries, **parameters):
    is_sparse = n_features > 10_000

    def make_data():
        X = (make_text if is_sparse else make_samples)(n_samples + n_queries, n_features)
        return {"X": np.round(X / 3) if metric == "hamming" else X}

    def setup_estimator(estimator_class, data, **options):
        model = estimator_class(n_neighbors=10, metric=metric, **parameters, **options)
        return lambda: model.fit(data["X"][n_queries:]).kneighbors(data["X"][:n_queries])[0]

    metric_name = " ".join([metric, *(f"{key} = {value}" for key, value in parameters.items())])
    shape = ("sparse " if is_sparse else "") + format_shape(n_samples, format_count(n_features))
    return make_sklearn_benchmark(
        name=f"10 nearest, {metric_name}, {shape}, {format_count(n_queries)} queries",
        make_data=make_data,
        setup=setup_estimator,
        sklearn_path="neighbors:NearestNeighbors",
        compare=partial(compare_values, rtol=1e-3),
    )


def make_kmeans_inference(method_name, n_samples, n_features, k):
    def setup_estimator(estimator_class, data, **options):
        init = data["X"][:k]
        model = estimator_class(k, init=init, n_init=1, max_iter=1, **options).fit(init)
        return lambda: getattr(model, method_name)(data["X"])

    return make_sklearn_benchmark(
        name=f"k-means {method_name}, {format_shape(n_samples, n_features)}, k = {k}",
        make_data=partial(_make_unlabeled, n_samples, n_features),
        setup=setup_estimator,
        sklearn_path="cluster:KMeans",
        compare=partial(compare_values, rtol=1e-4),
        summarize=lambda result, data: to_numpy(result).mean(dtype=float),
    )


def make_dataframe_kmeans(library, n_samples, n_features, k):
    return make_sklearn_benchmark(
        name=f"k-means, defaults, {format_shape(n_samples, n_features)} {library}, k = {k}",
        make_data=partial(_make_labeled, n_samples, n_features, "float64", library),
        setup=partial(setup_default_kmeans, k),
        sklearn_path="cluster:KMeans",
        compare=partial(compare_costs, cost_name="inertia", rtol=1e-9),
    )


def make_partial_fit(n_samples, n_features, k, batch_size):
    def fit_batches(estimator_class, data, **options):
        model = estimator_class(k, random_state=0, **options)
        for start in range(0, n_samples, batch_size):
            model.partial_fit(data["X"][start : start + batch_size])
        return model.inertia_

    shape = format_shape(n_samples, n_features)
    return make_sklearn_benchmark(
        name=f"partial_fit, {shape} in batches of {format_count(batch_size)}, k = {k}",
        make_data=partial(_make_unlabeled, n_samples, n_features),
        setup=lambda api, data, **options: partial(fit_batches, api, data, **options),
        sklearn_path="cluster:MiniBatchKMeans",
        compare=partial(compare_costs, cost_name="inertia", rtol=0.1),
    )


def make_default_mixture(n_samples, n_features, k, covariance_type):
    def setup_estimator(estimator_class, data, **options):
        warnings.simplefilter("ignore")
        model = estimator_class(k, covariance_type=covariance_type, random_state=0, **options)

        def fit_and_predict():
            model.fit(data["X"]).predict_proba(data["X"])
            return -model.lower_bound_

        return fit_and_predict

    return make_sklearn_benchmark(
        name=(
            f"Gaussian mixture, {covariance_type}, defaults and predict_proba, "
            f"{format_shape(n_samples, n_features)}, {k} components"
        ),
        make_data=partial(_make_unlabeled, n_samples, n_features, dtype="float64", n_centers=k),
        setup=setup_estimator,
        sklearn_path="mixture:GaussianMixture",
        compare=partial(compare_costs, cost_name="negative log-likelihood", rtol=0.01),
    )


def make_metric_density(name, metric, n_samples, **parameters):
    """Return a benchmark of a density method with `metric` "haversine" or "precomputed"."""

    def make_data():
        from sklearn.metrics import pairwise_distances

        if metric == "haversine":
            return {"X": np.radians(make_samples(n_samples, 2, "places", "float64"))}
        return {"X": pairwise_distances(make_samples(n_samples, 3, dtype="float64", n_centers=5))}

    def setup_estimator(estimator_class, data, **options):
        warnings.simplefilter("ignore")
        options |= parameters
        return lambda: estimator_class(metric=metric, **options).fit_predict(data["X"])

    return make_sklearn_benchmark(
        name=f"{name}, {metric}, {format_count(n_samples)} rows",
        make_data=make_data,
        setup=setup_estimator,
        sklearn_path=f"cluster:{name}",
        compare=partial(compare_partitions, min_ari=0.95),
    )
