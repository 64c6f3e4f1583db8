"""`classify`, which fits a classifier to a table, and `predict`, which applies a saved model."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

import gpucluster
from gpucluster._arrays import Array
from gpucluster._estimator.labels import make_label_array
from gpucluster.cli import _models as models
from gpucluster.cli._database import Table
from gpucluster.cli._features import Features, find_column, read_features
from gpucluster.cli._options import add_method_options, get_method_arguments
from gpucluster.cli._outputs import (
    add_output_options,
    print_report,
    show_progress,
    stage_outputs,
    write_figure,
)
from gpucluster.cli._sources import (
    TABLE_SUFFIXES,
    add_input_options,
    open_source,
    open_table,
    write_labeled,
)

_CLASSIFIERS = {
    "knn": gpucluster.KNeighborsClassifier,
    "centroid": gpucluster.NearestCentroid,
    "mean-distance": gpucluster.MeanDistanceClassifier,
    "prototype": gpucluster.PrototypeClassifier,
}
_MAX_TEST_SAMPLES = 10_000


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "classify", help="Fit a classifier to a labeled table, and label a second table."
    )
    parser.add_argument("training", type=Path, help="a table with a column of class labels")
    parser.add_argument("file", type=Path, nargs="?", help="a table to label")
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the class label column")
    parser.add_argument(
        "--method", choices=_CLASSIFIERS, default="knn", help="the classifier (default: knn)"
    )
    models.add_scale_option(parser)
    add_method_options(parser, *_CLASSIFIERS.values())
    add_output_options(
        parser, TABLE_SUFFIXES, "write the second table with a `predicted` column", can_save=True
    )
    add_input_options(parser)
    parser.set_defaults(run=_run_classify)

    parser = subparsers.add_parser("predict", help="Label a table with a saved model.")
    parser.add_argument("model", type=Path, help="a model file written by --save")
    parser.add_argument("file", type=Path, help="a table with the model's feature columns")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: auto)")
    add_output_options(
        parser, TABLE_SUFFIXES, "write the table with a `cluster` or `predicted` column"
    )
    add_input_options(parser)
    parser.set_defaults(run=_run_predict)


def _run_classify(options: argparse.Namespace) -> None:
    if options.file is None and (options.output or options.plot):
        raise ValueError("--output and --plot require a second table to label.")
    estimator_class = _CLASSIFIERS[options.method]
    model = estimator_class(**get_method_arguments(estimator_class, options))
    with (
        stage_outputs(options, options.training, options.file) as paths,
        show_progress(3) as start_step,
    ):
        start_step("reading")
        table = open_table(options.training, options)
        target_column = find_column(table, options.target)
        if target_column in (find_column(table, name) for name in options.columns or ()):
            raise ValueError(f"--columns must not include the --target column {options.target!r}.")
        features = read_features(table, options, options.columns, [*options.ignore, options.target])
        y = _read_class_labels(table, target_column, features.row_mask)
        X, scaler = models.preprocess_features(features, model.metric, options)

        start_step("fitting")
        accuracy = _compute_held_out_accuracy(clone(model), X, y)
        summary = models.make_summary(features, model.fit(X, y)) | {"held_out_accuracy": accuracy}

        start_step("predicting")
        records = []
        if options.file is not None:
            # --columns and --ignore apply to the training table only.
            options.columns = None
            options.ignore = []
            queries = open_source(options.file, options, features.names)
            records = _predict_labels(models.prepend_scaler(model, scaler), queries, paths)
        if "save" in paths:
            models.save_model(model, scaler, features, paths["save"])
    print_report(options, summary, records, "classes")


def _read_class_labels(table: Table, column: int, row_mask: Array | None) -> Array:
    is_empty = f"coalesce(trim(c{column}::VARCHAR), '') = ''"
    if table.fetch_row(f"SELECT bool_or({is_empty}) FROM cells")[0]:
        raise ValueError(
            f"Column {table.column_names[column]!r}, "
            f"row {table.find_first_row(column, is_empty)[0]}: the class label is empty."
        )
    expression = f"trim(c{column})" if table.column_types[column] == "VARCHAR" else f"c{column}"
    y = make_label_array(table.fetch_column(expression).tolist())
    return y if row_mask is None else y[row_mask]


def _compute_held_out_accuracy(model: Any, X: Array, y: Array) -> float | None:
    """Score on a random 20% of the samples after fitting the rest. Return None if too few."""
    n_test = min(len(X) // 5, _MAX_TEST_SAMPLES)
    is_test = np.random.default_rng(0).permutation(len(X)) < n_test
    is_too_small = len(X) < 20 or len(X) - n_test < getattr(model, "n_neighbors", 1)
    if is_too_small or len(set(y[~is_test].tolist())) < 2:
        return None
    return float(model.fit(X[~is_test], y[~is_test]).score(X[is_test], y[is_test]))


def _run_predict(options: argparse.Namespace) -> None:
    with (
        stage_outputs(options, options.model, options.file) as paths,
        show_progress(2) as start_step,
    ):
        start_step("reading")
        model = gpucluster.load(options.model, options.device)
        if not hasattr(model, "predict"):
            raise ValueError(
                f"{type(_get_final_estimator(model)).__name__} does not support predict. "
                "Cluster the new rows together with the training rows."
            )
        names = getattr(model, "feature_names_in_", None)
        features = open_source(options.file, options, None if names is None else list(names))

        start_step("predicting")
        records = _predict_labels(model, features, paths)
    summary = models.make_summary(features, _get_final_estimator(model)) | {
        "device": options.device
    }
    print_report(options, summary, records, "classes" if is_classifier(model) else "clusters")


def _get_final_estimator(model: Any) -> Any:
    return model[-1] if isinstance(model, Pipeline) else model


def _predict_labels(model: Any, features: Features, paths: dict[str, Path]) -> list[dict[str, Any]]:
    """Predict the labels, write the table and figure in `paths`, and return a record per label."""
    metric = getattr(_get_final_estimator(model), "metric", "euclidean")
    label_key = "predicted" if is_classifier(model) else "cluster"
    with warnings.catch_warnings():
        # `open_source` has already matched the columns by name.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        labels = model.predict(features.X)
    if "output" in paths:
        write_labeled(features, paths["output"], label_key, labels)
    if "plot" in paths:
        scale = getattr(model[0], "scale_", None) if isinstance(model, Pipeline) else None
        X_scaled = features.X / (1 if scale is None else scale)
        with write_figure(paths["plot"]) as ax:
            models.plot_clusters(ax, features, X_scaled, labels, metric)
    return models.summarize_clusters(features, labels, metric, label_key)
