"""CSV and TSV input. DuckDB detects the layout; dropped data or an ambiguous header is an error."""

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any, cast

import duckdb

from gpucluster.cli._database import Table, escape_path, make_default_names, open_connection

_DIALECT = """
    header = false, all_varchar = true, comment = '', quote = '"', escape = '"',
    encoding = $encoding
"""
_N_HEAD_ROWS = 200

# The separator, the number of lines above the table, and the number of columns.
type _Layout = tuple[str, int, int]


def read_text_table(path: Path, options: argparse.Namespace) -> Table:
    connection = open_connection()
    parameters = {"path": escape_path(path), "encoding": options.encoding}
    try:
        separator, n_skipped_lines, n_columns = _detect_layout(connection, parameters, options)
        columns = ", ".join(f"c{column}: 'VARCHAR'" for column in range(n_columns))
        is_nonempty = " OR ".join(f"trim(c{column}) <> ''" for column in range(n_columns))
        connection.execute(
            f"""CREATE TABLE cells AS FROM read_csv(
                    $path, {_DIALECT}, auto_detect = false, delim = $separator, skip = $skip,
                    columns = {{{columns}}}, hive_partitioning = false, store_rejects = true
                ) WHERE {is_nonempty}""",
            parameters | {"separator": separator, "skip": n_skipped_lines},
        )
    except duckdb.InvalidInputException as error:
        raise ValueError(
            f"Cannot parse {path}. Check for mixed line endings or an unclosed quotation mark, "
            f"or pass --separator, --skip or --encoding. DuckDB reports: {error}"
        ) from error
    _check_rejected_lines(connection, path, n_columns)

    head = connection.execute(f"FROM cells LIMIT {_N_HEAD_ROWS}").fetchall()
    head = [[(cell or "").strip() for cell in row] for row in head]
    n_title_rows = _count_title_rows(head) if options.skip is None else 0
    n_skipped_lines += n_title_rows
    has_header = (
        _detect_header(head[n_title_rows:], path) if options.header is None else options.header
    )
    if n_skipped_lines and not has_header and options.skip is None:
        raise ValueError(
            f"{path} starts with {n_skipped_lines} short line(s) and has no header. "
            f"If they are a title, pass --skip {n_skipped_lines}; "
            "if the comma is a decimal mark, pass --separator ';'."
        )
    names = make_default_names(n_columns)
    if has_header and head:
        header = connection.execute(f"FROM cells LIMIT 1 OFFSET {n_title_rows}").fetchone()
        names = [cell or "" for cell in header]
    if n_columns == 1 and options.separator is None and re.search("[,;\t]", names[0]):
        raise ValueError(
            f"The rows of {path} cannot be split on the separator in its header. "
            "Check for an unclosed quotation mark, or pass --separator."
        )

    connection.execute(
        "DELETE FROM cells WHERE rowid IN (SELECT rowid FROM cells LIMIT ?)",
        [n_title_rows + has_header],
    )
    connection.execute(
        "DELETE FROM cells WHERE rowid IN (SELECT rowid FROM cells ORDER BY rowid DESC LIMIT ?)",
        [options.footer or 0],
    )
    notes = [f"{n_skipped_lines} line(s) above the header"] if n_skipped_lines else []
    return Table(path, connection, names, ["VARCHAR"] * n_columns, has_header, separator, notes)


def _check_rejected_lines(connection: Any, path: Path, n_columns: int) -> None:
    """Raise if DuckDB rejected a line that contains anything but whitespace."""
    query = r"SELECT line, error_type FROM reject_errors WHERE regexp_matches(csv_line, '\S')"
    if rejected := connection.execute(f"{query} ORDER BY line LIMIT 1").fetchone():
        mismatch = f"fields than the table's {n_columns}. Correct it, or pass --separator or --skip"
        causes = {
            "TOO MANY COLUMNS": f"has more {mismatch}",
            "MISSING COLUMNS": f"has fewer {mismatch}",
            "INVALID ENCODING": "has an invalid encoding. Save it as UTF-8, or pass --encoding",
            "UNQUOTED VALUE": "has an unclosed quotation mark",
        }
        cause = causes.get(rejected[1], "cannot be parsed. Check its length and the line endings")
        raise ValueError(f"Line {rejected[0]} of {path} {cause}.")


def _detect_layout(
    connection: Any, parameters: dict[str, Any], options: argparse.Namespace
) -> _Layout:
    def sniff_layout(separator: str | None, *, ignore_errors: bool = False) -> _Layout:
        overrides = {"delim": separator, "skip": options.skip, "ignore_errors": ignore_errors}
        overrides = {key: value for key, value in overrides.items() if value is not None}
        arguments = _DIALECT + "".join(f", {key} = ${key}" for key in overrides)
        query = f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv($path, {arguments})"
        return cast(_Layout, connection.execute(query, parameters | overrides).fetchone())

    if options.separator is not None:
        separator = "\t" if options.separator in ("tab", r"\t") else options.separator
        return sniff_layout(separator, ignore_errors=True)
    # Strict sniffing raises on an invalid encoding, and finds one column if row lengths differ.
    # In both cases, ignore errors here, so that `reject_errors` identifies the malformed line.
    layout = None
    with contextlib.suppress(duckdb.InvalidInputException):
        layout = sniff_layout(None)
    if layout is None or (layout[2] == 1 and options.decimal != ","):
        layout = sniff_layout(None, ignore_errors=True)
    if layout[0] == ",":
        # Decimal commas can outnumber the real separators.
        for separator in (";", "\t"):
            with contextlib.suppress(duckdb.InvalidInputException):
                _, n_skipped_lines, n_columns = sniff_layout(separator)
                if n_columns > 1 and n_skipped_lines <= layout[1]:
                    return separator, n_skipped_lines, n_columns
    return layout


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.,]*\d\.?([eE][+-]?\d+)?", cell) is not None


def _count_title_rows(head: list[list[str]]) -> int:
    """Count the leading title lines, which a spreadsheet pads with separators to look like rows."""
    for index, row in enumerate(head[:-1]):
        is_dense = sum(map(bool, row)) >= max(min(len(row), 2), sum(map(bool, head[-1])) / 2)
        is_indexed_header = not row[0] and any(map(_is_number, head[index + 1]))
        if is_dense or is_indexed_header or any(map(_is_number, row)):
            return index
    return 0


def _detect_header(head: list[list[str]], path: Path) -> bool:
    """Return whether the first row holds column names. Raise if that is ambiguous."""
    if len(head) < 2:
        return not any(map(_is_number, head[0] if head else []))
    # The first two cells of each column that is mostly numeric below the first row.
    numeric_columns = [
        (first, cells[0])
        for first, *cells in zip(*head, strict=True)
        if 2 * sum(map(_is_number, cells)) > len(cells)
    ]
    numbers = [(first, second) for first, second in numeric_columns if _is_number(first)]
    if not numbers:
        return True
    # A header of years or column numbers looks like data.
    integers = [int(first) for first, _ in numbers if first.isdecimal()]
    is_consecutive = len(integers) == len(numbers) > 1 and all(
        value == integers[0] + i for i, value in enumerate(integers)
    )
    has_fractions = any(not second.lstrip("+-").isdecimal() for _, second in numbers)
    is_ambiguous = is_consecutive and (has_fractions or len(integers) > 3 or integers[0] > 1900)
    if is_ambiguous or len(numbers) < len(numeric_columns):
        raise ValueError(
            f"The first row of {path} ({', '.join(head[0][:6])}) could be a header or data. "
            "Pass --header or --no-header."
        )
    return False
