"""Read an input file as features, and write it back with a label for each row."""

import argparse
import csv
from pathlib import Path

import numpy as np

from gpucluster._arrays import Array
from gpucluster._arrays.inputs import read_samples
from gpucluster.cli._database import (
    TEXT_SEPARATORS,
    Table,
    make_default_names,
    make_table,
    read_parquet,
)
from gpucluster.cli._features import Features, read_features
from gpucluster.cli._text_files import read_text_table

TABLE_SUFFIXES = (*TEXT_SEPARATORS, ".parquet", ".npy")


def _parse_column_names(text: str) -> list[str]:
    return next(csv.reader([text]))


def add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input options")
    group.add_argument(
        "--columns",
        type=_parse_column_names,
        metavar="A,B",
        help="the feature columns, by name or 1-based number "
        "(default: numeric columns that are not identifiers)",
    )
    group.add_argument(
        "--ignore",
        type=_parse_column_names,
        action="extend",
        default=[],
        metavar="A,B",
        help="columns to exclude from the features",
    )
    group.add_argument(
        "--skip-bad-rows",
        action="store_true",
        help="leave rows with an empty or non-numeric feature unlabeled",
    )
    group.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,"
    )
    group.add_argument("--separator", help="the field separator: a character, or 'tab'")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row is a header"
    )
    group.add_argument("--skip", type=int, metavar="N", help="number of lines above the table")
    group.add_argument("--footer", type=int, metavar="N", help="number of trailing rows to drop")
    group.add_argument(
        "--encoding",
        choices=["utf-8", "utf-16", "latin-1"],
        default="utf-8",
        help="the encoding of a text file (default: utf-8)",
    )


def write_labeled(features: Features, path: Path, base_name: str, labels: Array) -> str:
    """Write the input table with a column of `labels`, and return that column's name.

    The name is the first of base_name, base_name_2, ... that no input column has.
    """
    table = features.table
    names = {name.strip().lower() for name in table.column_names} if table else set()
    candidates = (base_name, *(f"{base_name}_{i}" for i in range(2, len(names) + 3)))
    label_column = next(name for name in candidates if name not in names)
    classes = None
    if labels.dtype.kind not in "iu":
        classes, labels = np.unique(labels, return_inverse=True)
    codes = labels
    if (row_mask := features.row_mask) is not None:
        codes = np.ma.masked_all(len(row_mask), np.int64)
        codes[row_mask] = labels
    if path.suffix.lower() != ".npy":
        table = table or make_table(features.path, features.X)
        table.write_labeled(path, label_column, codes, classes)
    elif row_mask is not None:
        raise ValueError("A .npy output cannot hold unlabeled rows. Write .csv or .parquet.")
    else:
        with path.open("wb") as file:
            np.save(file, codes if classes is None else np.array(classes.tolist())[codes])
    return label_column


def open_table(path: Path, options: argparse.Namespace) -> Table:
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty.")
    if (suffix := path.suffix.lower()) == ".npy":
        return make_table(path, _map_npy(path))
    if suffix in (".xls", ".xlsx", ".ods", ".json", ".npz"):
        raise ValueError(f"Cannot read {path}. Convert it to CSV, TSV, Parquet or .npy.")
    return read_parquet(path) if suffix in (".parquet", ".pq") else read_text_table(path, options)


def open_source(
    path: Path, options: argparse.Namespace, feature_names: list[str] | None = None
) -> Features:
    """Read `--columns` if set, else a fitted model's `feature_names`, else detect the features."""
    needs_table = options.columns or options.ignore or options.skip_bad_rows
    if path.suffix.lower() == ".npy" and not needs_table:
        X = _map_npy(path)
        return Features(path, X, make_default_names(X.shape[1]))
    table = open_table(path, options)
    if feature_names and not table.has_header and feature_names[0] not in table.column_names:
        feature_names = None
    return read_features(table, options, options.columns or feature_names, options.ignore)


def _map_npy(path: Path) -> Array:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not a numeric .npy file: {error}") from None
    return read_samples(array[:, None] if array.ndim == 1 else array, str(path))
