"""Gaussian mixtures, scores, mini-batch k-means, sparse k-means and superpixels."""

import warnings
from functools import partial

import numpy as np

from bench.benchmark import (
    Benchmark,
    bind_setup,
    compare_costs,
    compare_values,
    format_count,
    format_shape,
    make_sklearn_benchmark,
    to_numpy,
    to_torch,
)
from bench.datasets import make_samples, make_text


def make_mixture(n_samples, n_features, k, target=10, covariance_type="full", kind="blobs"):
    def setup_estimator(estimator_class, data, **options):
        warnings.simplefilter("ignore")
        precision = np.eye(n_features) if covariance_type == "full" else np.ones(n_features)
        model = estimator_class(
            k,
            covariance_type=covariance_type,
            max_iter=20,
            tol=0,
            weights_init=np.full(k, 1 / k),
            means_init=data["X"][:k],
            precisions_init=np.stack([precision] * k),
            **options,
        )
        return lambda: model.fit(data["X"]).lower_bound_

    def setup_torchgmm(data):
        from torchgmm.bayes import GaussianMixture

        X = to_torch(data["X"])
        options = {
            "covariance_type": covariance_type,
            # With a single batch it would take two passes per step.
            "batch_size": min(2**20, n_samples // 2),
            "convergence_tolerance": 0,
            "trainer_params": {
                "max_epochs": 20,
                "accelerator": "gpu",
                "devices": 1,
                "enable_progress_bar": False,
            },
        }
        return lambda: -GaussianMixture(k, init_means=X[:k], **options).fit(X).nll_

    shape = format_shape(n_samples, n_features, kind)
    return make_sklearn_benchmark(
        name=f"Gaussian mixture, {covariance_type}, 20 steps, {shape}, {k} components",
        make_data=lambda: {"X": make_samples(n_samples, n_features, kind, n_centers=20)},
        setup=setup_estimator,
        sklearn_path="mixture:GaussianMixture",
        compare=partial(compare_values, rtol=1e-3),
        target=target,
        gpu_baselines={"torchgmm": setup_torchgmm},
    )


def make_score(name, n_samples, n_features, n_centers=100, rtol=1e-3):
    """`name` is that of a function in `sklearn.metrics`, with or without its suffix "_score"."""

    def make_data():
        X = make_samples(n_samples, n_features, n_centers=n_centers)
        return {"X": X, "y": (X[:, :4] > 0) @ [1, 2, 4, 8]}

    return make_sklearn_benchmark(
        name=f"{name}, {format_shape(n_samples, n_features)}",
        make_data=make_data,
        setup=lambda score, data, **options: partial(score, data["X"], data["y"], **options),
        sklearn_path=f"metrics:{name.removesuffix('_score')}_score",
        compare=partial(compare_values, rtol=rtol),
        target=5,
    )


make_silhouette = partial(make_score, "silhouette", n_centers=20, rtol=1e-5)


def setup_default_kmeans(k, estimator_class, data, **options):
    return lambda: estimator_class(k, random_state=0, **options).fit(data["X"]).inertia_


def make_minibatch(n_samples, n_features, k):
    return make_sklearn_benchmark(
        name=f"mini-batch k-means, defaults, {format_shape(n_samples, n_features)}, k = {k}",
        make_data=lambda: {"X": make_samples(n_samples, n_features)},
        setup=partial(setup_default_kmeans, k),
        sklearn_path="cluster:MiniBatchKMeans",
        compare=partial(compare_costs, cost_name="inertia", rtol=0.05),
        target=None,
    )


def make_sparse_kmeans(n_documents, n_terms, k):
    def setup_estimator(estimator_class, data, **options):
        return lambda: estimator_class(k, random_state=0, **options).fit_predict(data["X"])

    def compute_cosine_cost(labels, data):
        from scipy.sparse import csr_array

        membership = csr_array((np.ones(n_documents), (to_numpy(labels), np.arange(n_documents))))
        return n_documents - np.sqrt((membership @ data["X"]).power(2).sum(axis=1)).sum()

    shape = format_shape(n_documents, format_count(n_terms))
    return Benchmark(
        name=f"cosine k-means, defaults, sparse {shape}, k = {k}",
        make_data=lambda: {"X": make_text(n_documents, n_terms)},
        setup=bind_setup("gpucluster:KMeans", setup_estimator, metric="cosine"),
        baselines={"scikit-learn": bind_setup("sklearn.cluster:KMeans", setup_estimator)},
        compare=partial(compare_costs, cost_name="cosine cost", rtol=0.005),
        target=1,
        summarize=compute_cosine_cost,
    )


def _summarize_segments(labels, data):
    """Return the mean squared error of the segments' mean colors, and the number of segments."""
    labels = to_numpy(labels).ravel()
    pixel_counts = np.maximum(np.bincount(labels), 1)
    color_error = sum(
        np.mean((channel - (np.bincount(labels, channel) / pixel_counts)[labels]) ** 2)
        for channel in data["image"].reshape(-1, 3).T.astype(float)
    )
    return color_error, len(np.unique(labels))


def _compare_segments(actual, expected):
    agrees, note = compare_costs(actual[0], expected[0], "color error", rtol=0)
    return agrees, f"{note}, {expected[1]} segments vs. {actual[1]}"


def make_slic(image_size, n_segments):
    def make_data():
        from PIL import Image
        from sklearn.datasets import load_sample_image

        image = Image.fromarray(load_sample_image("china.jpg"))
        return {"image": np.asarray(image.resize((image_size,) * 2, Image.Resampling.BICUBIC))}

    def setup_function(slic, data, **options):
        return partial(slic, data["image"], n_segments, **options)

    return Benchmark(
        name=f"SLIC, {image_size}×{image_size}, {n_segments} segments",
        make_data=make_data,
        setup=bind_setup("gpucluster:slic", setup_function),
        baselines={"scikit-image": bind_setup("skimage.segmentation:slic", setup_function)},
        compare=_compare_segments,
        target=5,
        summarize=_summarize_segments,
    )


BENCHMARKS = [
    make_mixture(200_000, 16, 32),
    make_silhouette(30_000, 32),
    make_slic(2048, 2000),
    make_sparse_kmeans(200_000, 50_000, 20),
    make_minibatch(1_000_000, 32, 256),
]
