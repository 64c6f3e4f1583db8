"""A subcommand for each clustering method, and `choose-k`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gpucluster
from gpucluster import plot
from gpucluster._arrays import Array
from gpucluster.cli import _models as models
from gpucluster.cli._options import add_method_options, get_method_arguments
from gpucluster.cli._outputs import (
    add_output_options,
    print_report,
    show_progress,
    stage_outputs,
    write_figure,
)
from gpucluster.cli._sources import TABLE_SUFFIXES, add_input_options, open_source, write_labeled

# The help is literal because `python -OO` strips docstrings.
COMMANDS: dict[str, tuple[Callable[..., Any], str]] = {
    "kmeans": (gpucluster.KMeans, "K-means clustering with exact assignments."),
    "minibatch-kmeans": (gpucluster.MiniBatchKMeans, "K-means on random mini-batches."),
    "gaussian-mixture": (gpucluster.GaussianMixture, "Gaussian mixture model, fitted by EM."),
    "isodata": (gpucluster.ISODATA, "K-means that splits and merges clusters."),
    "leader": (gpucluster.LeaderClustering, "Leader clustering: one pass, in input order."),
    "maxmin": (gpucluster.MaxMinClustering, "Max-min (farthest-first) clustering."),
    "dbscan": (gpucluster.DBSCAN, "Density-based clustering, exact and in linear memory."),
    "hdbscan": (gpucluster.HDBSCAN, "Hierarchical density-based clustering."),
    "optics": (gpucluster.OPTICS, "Density-based clustering from a reachability ordering."),
    "agglomerative": (gpucluster.AgglomerativeClustering, "Bottom-up hierarchical clustering."),
    "divisive": (gpucluster.DivisiveClustering, "Top-down hierarchical clustering."),
    "choose-k": (gpucluster.choose_k, "Fit k-means for each k, and select k by silhouette."),
}


def add_commands(subparsers: Any) -> None:
    for name, (target, description) in COMMANDS.items():
        parser = subparsers.add_parser(name, help=description, description=description)
        parser.add_argument("file", type=Path, help="a CSV, TSV, Parquet or .npy table")
        models.add_scale_option(parser)
        add_method_options(parser, target)
        if target is gpucluster.choose_k:
            parser.add_argument(
                "-k",
                "--ks",
                type=_parse_ranges,
                default="2-10",
                help="the values of k to try, such as 4,8,16 (default: 2-10)",
            )
        add_output_options(
            parser,
            TABLE_SUFFIXES,
            "write the table with a `cluster` column; for .npy, only the labels",
            can_save=True,
        )
        add_input_options(parser)
        parser.set_defaults(run=_run_clustering, target=target)


def _parse_ranges(text: str) -> list[int]:
    """Parse "2-4,8" as [2, 3, 4, 8]."""
    ranges = [[int(bound) for bound in item.split("-")] for item in text.split(",")]
    return [k for bounds in ranges for k in range(bounds[0], bounds[-1] + 1)]


def _run_clustering(options: argparse.Namespace) -> None:
    arguments = get_method_arguments(options.target, options)
    if "distance_threshold" in arguments:
        arguments.setdefault("n_clusters", None)
    metric = arguments.get("metric", "euclidean")
    choice = None
    with stage_outputs(options, options.file) as paths, show_progress(3) as start_step:
        start_step("reading")
        features = open_source(options.file, options)
        X, scaler = models.preprocess_features(features, metric, options)

        start_step("clustering")
        if options.target is gpucluster.choose_k:
            choice = gpucluster.choose_k(X, options.ks, **arguments)
            model = choice.model
            labels = model.labels_
        else:
            model = options.target(**arguments)
            labels = model.fit_predict(X)

        start_step("writing")
        summary = models.make_summary(features, model)
        records = models.summarize_clusters(features, labels, metric)
        if "output" in paths:
            label_column = write_labeled(features, paths["output"], "cluster", labels)
            summary["written"] = f"{options.output}, with the column {label_column}"
        if "save" in paths:
            models.save_model(model, scaler, features, paths["save"])
        if "plot" in paths and choice is not None:
            with write_figure(paths["plot"], nrows=2, ncols=2) as axes:
                plot.k_scores(choice, ax=axes)
        elif "plot" in paths:
            plot_diagnostic = _select_diagnostic_plot(model, X)
            figsize, ncols = ((14, 6), 2) if plot_diagnostic else ((8, 6), 1)
            with write_figure(paths["plot"], figsize, ncols=ncols, squeeze=False) as axes:
                models.plot_clusters(axes[0, 0], features, X, labels, metric)
                if plot_diagnostic:
                    plot_diagnostic(ax=axes[0, 1])
    if choice is not None:
        summary |= {"best_k": choice.best_k, "sample_size": choice.silhouette_sample_size}
        score_names = ("silhouette", "inertia", "calinski_harabasz", "davies_bouldin")
        records = [
            {"k": k} | {name: getattr(choice, name)[index] for name in score_names}
            for index, k in enumerate(choice.ks)
        ]
    print_report(options, summary, records, "clusters" if choice is None else "scores")


def _select_diagnostic_plot(model: Any, X: Array) -> Callable[..., Any] | None:
    """Return a function of `ax` that draws the method's diagnostic plot, if it has one."""
    if isinstance(model, gpucluster.OPTICS):
        return partial(plot.reachability, model)
    if isinstance(model, gpucluster.DBSCAN) and model.min_samples <= len(X):
        search = {name: getattr(model, name) for name in ("metric", "p", "metric_params", "device")}
        return partial(plot.k_distance, X, model.min_samples, **search)
    return partial(plot.dendrogram, model) if hasattr(model, "children_") else None
