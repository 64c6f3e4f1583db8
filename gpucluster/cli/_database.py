"""A table in DuckDB. Its columns are named c0, c1, ..., which keeps user text out of the SQL."""

import glob
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from gpucluster._arrays import Array

TEXT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ","}


def open_connection() -> Any:
    # DuckDB must not download extensions, or spill to the user's working directory.
    settings = {"autoinstall_known_extensions": False, "temp_directory": ""}
    connection = duckdb.connect(config=settings)  # type: ignore[arg-type]
    connection.execute("SET enable_progress_bar = false")
    return connection


def escape_path(path: Path) -> str:
    """Keep DuckDB from interpreting wildcards and URL schemes in a file name."""
    return glob.escape(str(path.absolute()))


@dataclass
class Table:
    """An input file whose rows are in the SQL table `cells` of `connection`."""

    path: Path
    connection: Any
    column_names: list[str]
    column_types: list[str]
    has_header: bool = True
    separator: str | None = None  # Set for text files, whose columns are all VARCHAR.
    notes: list[str] = field(default_factory=list)

    def fetch_row(self, query: str) -> Any:
        return self.connection.execute(query).fetchone()

    def fetch_column(self, expression: str) -> Array:
        (values,) = self.connection.execute(f"SELECT {expression} FROM cells").fetchnumpy().values()
        return values

    def find_first_row(self, column: int, condition: str) -> tuple[int, Any]:
        """Return the 1-based number of the first row that satisfies `condition`, and its cell."""
        row_number, cell = self.fetch_row(
            f"""FROM (SELECT row_number() OVER () AS n, c{column} FROM cells)
                WHERE {condition} ORDER BY n LIMIT 1"""
        )
        return row_number, cell

    def write_labeled(
        self, path: Path, label_column: str, codes: Array, classes: Array | None
    ) -> None:
        """Write the table plus `classes[codes]`, or `codes`. A masked code gives an empty cell."""
        self.connection.register(
            "labels",
            {"code": np.ma.getdata(codes).astype(np.int64), "is_masked": np.ma.getmaskarray(codes)},
        )
        parameters: dict[str, Any] = {"path": str(path)}
        if classes is not None:
            parameters["classes"] = classes.tolist()
        label = "code" if classes is None else "$classes[code + 1]"
        columns = [f"c{column}" for column in range(len(self.column_names))]
        columns.append(f"CASE WHEN NOT is_masked THEN {label} END")
        names = [*self.column_names, label_column]
        joined = "cells POSITIONAL JOIN labels"
        if (suffix := path.suffix.lower()) == ".parquet":
            aliases = ('"' + (name or "unnamed").replace('"', '""') + '"' for name in names)
            projection = ", ".join(map(" AS ".join, zip(columns, aliases, strict=True)))
            query = f"SELECT {projection} FROM {joined}"
            copy_options = "FORMAT parquet"
        else:
            # The header is written as a row, because SQL would change empty and duplicate names.
            parameters["names"] = [name or None for name in names]
            header = ", ".join(f"$names[{i + 1}]::VARCHAR" for i in range(len(names)))
            projection = ", ".join(f"({column})::VARCHAR" for column in columns)
            query = f"SELECT {header} UNION ALL SELECT {projection} FROM {joined}"
            is_same_format = self.separator is not None and suffix == self.path.suffix.lower()
            parameters["separator"] = self.separator if is_same_format else TEXT_SEPARATORS[suffix]
            copy_options = "FORMAT csv, HEADER false, DELIMITER $separator"
        self.connection.execute(f"COPY ({query}) TO $path ({copy_options})", parameters)


def read_parquet(path: Path) -> Table:
    connection = open_connection()
    scan = "read_parquet(?, hive_partitioning = false)"
    schema = connection.execute(f"DESCRIBE FROM {scan}", [escape_path(path)]).fetchall()
    aliases = ", ".join(f"c{column}" for column in range(len(schema)))
    connection.execute(f"CREATE TABLE cells AS FROM {scan} AS file({aliases})", [escape_path(path)])
    return Table(path, connection, [row[0] for row in schema], [row[1] for row in schema])


def make_table(path: Path, X: Array) -> Table:
    connection = open_connection()
    dtype = np.float32 if X.dtype == np.float16 else X.dtype.newbyteorder("=")
    connection.register("cells", {f"c{i}": np.array(column, dtype) for i, column in enumerate(X.T)})
    names = make_default_names(X.shape[1])
    return Table(path, connection, names, ["DOUBLE"] * len(names), has_header=False)


def make_default_names(n_columns: int) -> list[str]:
    return [f"column{i + 1}" for i in range(n_columns)]
