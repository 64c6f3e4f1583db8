"""Scaling, feature names and summaries, shared by the commands that fit or apply a model."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from gpucluster import plot, save
from gpucluster._arrays import Array
from gpucluster._arrays.coordinates import find_coordinate_columns
from gpucluster._arrays.sorting import encode_labels
from gpucluster._distance.minkowski import EUCLIDEAN
from gpucluster._distance.registry import resolve_metric
from gpucluster._search.centroids import compute_group_means
from gpucluster.cli._features import Features

_GEOGRAPHIC_METRICS = ("geo", "haversine")


def add_scale_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scale", action="store_true", help="standardize each feature to mean 0 and variance 1"
    )


def preprocess_features(
    features: Features, metric: str, options: argparse.Namespace
) -> tuple[Array, StandardScaler | None]:
    """Return the model's input X, and the fitted scaler if `--scale` is set.

    For a geographic metric, reduce `features` in place to latitude and longitude, in that order.
    """
    if metric in (*_GEOGRAPHIC_METRICS, "precomputed") and options.scale:
        raise ValueError(f"--scale cannot be used with --metric {metric}.")
    if metric in _GEOGRAPHIC_METRICS:
        names = features.names
        latitudes, longitudes = find_coordinate_columns(names)
        if len(latitudes) == len(longitudes) == 1 and (not options.columns or len(names) == 2):
            columns = latitudes + longitudes
            features.exclusions |= {
                name: "not a coordinate" for i, name in enumerate(names) if i not in columns
            }
            features.X = features.X[:, columns]
            features.names = [names[column] for column in columns]
        elif not options.columns and names != ["column1", "column2"]:
            raise ValueError(f"--metric {metric} requires --columns LATITUDE,LONGITUDE.")
    if not options.scale:
        return features.X, None
    scaler = StandardScaler().fit(features.X)
    return scaler.transform(features.X), scaler


def prepend_scaler(model: Any, scaler: StandardScaler | None) -> Any:
    return model if scaler is None else Pipeline([("scale", scaler), ("model", model)])


def save_model(model: Any, scaler: StandardScaler | None, features: Features, path: Path) -> None:
    first_step = model if scaler is None else scaler
    if features.table is not None and len(features.names) == first_step.n_features_in_:
        first_step.feature_names_in_ = np.array(features.names, dtype=object)
    save(prepend_scaler(model, scaler), path)


def make_summary(features: Features, model: Any) -> dict[str, Any]:
    return {
        "file": str(features.path),
        "rows": len(features.X),
        "skipped": features.table.notes if features.table else [],
        "bad_rows": None if features.row_mask is None else int((~features.row_mask).sum()),
        "columns": features.names,
        "not_used": features.exclusions,
        "method": type(model).__name__,
        "device": model.device_,
    }


def summarize_clusters(
    features: Features, labels: Array, metric_name: str, label_key: str = "cluster"
) -> list[dict[str, Any]]:
    """Return each cluster's size, and its mean in the input's units. Noise comes last."""
    X = features.X
    names = features.names
    if len(set(names)) != X.shape[1]:  # Duplicate names, or a list column.
        names = [f"feature{i + 1}" for i in range(X.shape[1])]
    classes, codes = encode_labels(labels)
    metric = resolve_metric(metric_name, {}, X) if metric_name in _GEOGRAPHIC_METRICS else EUCLIDEAN
    means = compute_group_means(X, codes, len(classes), metric).tolist()
    sizes = np.bincount(codes).tolist()
    # "centre" is a documented --json key, so it keeps its spelling.
    records = [
        {label_key: label, "size": n_rows, "centre": dict(zip(names, mean, strict=True))}
        for label, n_rows, mean in zip(classes.tolist(), sizes, means, strict=True)
    ]
    return sorted(records, key=lambda record: record[label_key] == -1)


def plot_clusters(ax: Any, features: Features, X_scaled: Array, labels: Array, metric: str) -> None:
    """Plot one or two features in the input's units. With more features, project `X_scaled`."""
    # Longitude goes on the horizontal axis.
    order = slice(None, None, -1 if metric in _GEOGRAPHIC_METRICS else 1)
    n_features = features.X.shape[1]
    names = features.names[order] if len(features.names) == n_features else None
    plot.clusters(features.X[:, order] if n_features <= 2 else X_scaled, labels, names=names, ax=ax)
