"""Select a table's feature columns and parse their numbers. Ambiguous input is an error."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpucluster._arrays import Array
from gpucluster.cli._database import Table

_NUMERIC_TYPE = re.compile(
    r"(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))(\[\d*\])?"
)
_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|uid|key|no|nr|num|number|code|zip|zipcode|postcode|phone|timestamp)|id .*|"
    r"(customer|user|client|account|order|product|row)id|index|idx|row|unnamed( \d+)?|"
    r"index level \d+|cluster( \d+)?|.*(编号|序号|代码|号码|编码|[\u4e00-\u9fff]id)|"
)
_MISSING_VALUES = "('', 'na', 'n/a', 'nan', 'null', 'none', '-', '?', '#n/a')"
# Matches a number with a currency, a unit or spaces between digits, but no date or address.
_DIGITS = r"\d[\d\s\x{a0}\x{202f}'']*([.,]\d{3})*([.,]\d+)?"
_FORMATTED_NUMBER = rf"[^\pL\d]{{0,3}}{_DIGITS}\s?([^\pL\d]{{0,2}}|[a-z]{{1,3}})"
# Both are keyed by the decimal mark.
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_GROUPED_NUMBERS = {
    ".": r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?",
    ",": r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?",
}
_N_SAMPLED_ROWS = 20_000


@dataclass
class Features:
    """The feature columns of the file at `path`."""

    path: Path
    X: Array
    names: list[str]
    table: Table | None = None  # None if X is a memory map of the whole file.
    # Maps the name of each excluded column to the reason.
    exclusions: dict[str, str] = field(default_factory=dict)
    # A mask of the table's rows that are in X; None if all are.
    row_mask: Array | None = None


def find_column(table: Table, name: str) -> int:
    """Return the index of the column with this name or, failing that, this 1-based number."""
    names = table.column_names
    matches = [i for i, candidate in enumerate(names) if candidate.strip() == name.strip()]
    if not matches and name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    if len(matches) != 1:
        raise ValueError(
            f"{table.path} has {'several columns' if matches else 'no column'} named {name!r}. "
            "Pass a name or a 1-based column number. "
            f"The columns are: {', '.join(names[:15])}{', ...' if len(names) > 15 else ''}"
        )
    return matches[0]


def read_features(
    table: Table,
    options: argparse.Namespace,
    selected_columns: list[str] | None,
    ignored_columns: list[str],
) -> Features:
    """Read `selected_columns` (if None, every numeric non-identifier), less `ignored_columns`."""
    if table.fetch_row("SELECT count(*) FROM cells")[0] == 0:
        raise ValueError(f"{table.path} has no rows.")
    reasons = {find_column(table, name): "as asked" for name in ignored_columns}
    if selected_columns is None:
        columns = [column for column in range(len(table.column_names)) if column not in reasons]
        reasons |= {i: reason for i in columns if (reason := _find_exclusion_reason(table, i))}
    else:
        columns = [find_column(table, name) for name in selected_columns]
    columns = [column for column in columns if column not in reasons]
    if not columns:
        details = "; ".join(f"{table.column_names[i]!r}: {reasons[i]}" for i in sorted(reasons)[:4])
        raise ValueError(
            f"{table.path} has no feature columns ({details}). Pass --columns or --separator."
        )

    decimal_mark = options.decimal or _detect_decimal_mark(table, columns)
    X = np.column_stack(
        [_parse_column(table, column, decimal_mark, options.skip_bad_rows) for column in columns]
    )
    if options.footer is None and table.separator is not None:
        _check_footer(table, X)
    names = [table.column_names[column].strip() for column in columns]
    exclusions = {
        table.column_names[column].strip() or f"column{column + 1}": reason
        for column, reason in sorted(reasons.items())
    }
    if options.skip_bad_rows and not (row_mask := np.isfinite(X).all(axis=1)).all():
        return Features(table.path, X[row_mask], names, table, exclusions, row_mask)
    return Features(table.path, X, names, table, exclusions)


def _find_exclusion_reason(table: Table, column: int) -> str | None:
    """Return why the column is not a feature, or None if it is one."""
    if table.column_types[column] == "VARCHAR":
        stride = table.fetch_row("SELECT count(*) FROM cells")[0] // _N_SAMPLED_ROWS + 1
        n_nonempty, n_numeric = table.fetch_row(
            f"""SELECT count(*), count_if(
                    TRY_CAST(cell AS DOUBLE) IS NOT NULL
                    OR regexp_full_match(cell, '{_FORMATTED_NUMBER}')
                )
                FROM (SELECT trim(c{column}) AS cell FROM cells WHERE rowid % {stride} = 0)
                WHERE lower(cell) NOT IN {_MISSING_VALUES}"""
        )
        if not n_nonempty or 2 * n_numeric < n_nonempty:
            return "text" if n_nonempty else "empty"
    elif not _NUMERIC_TYPE.fullmatch(table.column_types[column]):
        return "not numbers"
    return "an identifier" if _is_identifier(table, column) else None


def _is_identifier(table: Table, column: int) -> bool:
    name = table.column_names[column]
    n_nonempty, n_integers, n_zero_padded, n_fractions = table.fetch_row(
        rf"""SELECT
                count(cell),
                count_if(regexp_full_match(cell, '\d+(\.0+)?')),
                count_if(regexp_full_match(cell, '0\d+')),
                count_if(
                    NOT regexp_full_match(cell, '\d+(\.0+)?')
                    AND regexp_full_match(cell, '-?\d*[.,]\d+')
                )
            FROM (SELECT trim(c{column}::VARCHAR) AS cell FROM cells LIMIT {_N_SAMPLED_ROWS})"""
    )
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()
    is_list = "[" in table.column_types[column]
    if _IDENTIFIER_NAME.fullmatch(words) and not n_fractions and not is_list:
        return True
    if n_nonempty < 5 or n_integers < n_nonempty:
        return False
    n_rows, n_distinct, min_value, max_value = table.fetch_row(
        f"""SELECT count(*), count(DISTINCT value), min(value), max(value)
            FROM (SELECT TRY_CAST(c{column} AS DOUBLE) AS value FROM cells)"""
    )
    if n_zero_padded or n_distinct == n_rows == max_value - min_value + 1:
        return True
    if column == 0 and n_distinct == n_rows >= 10:
        values = np.ma.getdata(table.fetch_column(f"TRY_CAST(c{column} AS DOUBLE)"))
        is_fixed_length = min_value >= 1000 and len(f"{min_value:.0f}") == len(f"{max_value:.0f}")
        if is_fixed_length or (np.diff(values) > 0).all():
            raise ValueError(
                f"Column {name!r} may be an identifier, because it holds distinct integers. "
                f"Pass --ignore {name!r}, or list the features with --columns."
            )
    return False


def _detect_decimal_mark(table: Table, columns: list[int]) -> str:
    """Return the decimal mark that at least one cell requires and no cell contradicts."""
    text_columns = [column for column in columns if table.column_types[column] == "VARCHAR"]
    comma_columns = [
        column
        for column in text_columns
        if table.fetch_row(f"SELECT bool_or(contains(c{column}, ',')) FROM cells")[0]
    ]
    if not comma_columns and table.separator != ";":
        return "."

    def find_cell(mark: str, template: str) -> tuple[str, int, str] | None:
        """Return the column name, row number and text of the first cell that matches."""
        for column in comma_columns if mark == "," else text_columns:
            predicate = template.replace("CELL", f"trim(c{column})")
            condition = f"contains(c{column}, '{mark}') AND {predicate}"
            if table.fetch_row(f"SELECT 1 FROM cells WHERE {condition} LIMIT 1"):
                return table.column_names[column], *table.find_first_row(column, condition)
        return None

    # For each mark, a cell in which it must be decimal, and one in which it may group thousands.
    decisive = {}
    ambiguous = {}
    for mark, other in _THOUSANDS_SEPARATORS.items():
        is_grouped = f"regexp_full_match(CELL, '{_GROUPED_NUMBERS[other]}')"
        is_number = rf"regexp_full_match(CELL, '[+-]?[\d{other}]*[{mark}]\d*([eE][+-]?\d+)?')"
        decisive[mark] = find_cell(mark, f"{is_number} AND NOT {is_grouped}")
        ambiguous[mark] = find_cell(mark, is_grouped)
    if bool(decisive["."]) != bool(decisive[","]):
        return "." if decisive["."] else ","
    if conflict := decisive[","] or ambiguous[","] or ambiguous["."]:
        name, row_number, cell = conflict
        raise ValueError(
            f"Column {name!r}, row {row_number}: the decimal mark in {cell!r} is ambiguous. "
            "Pass --decimal ',' or --decimal '.'."
        )
    return "."


def _parse_column(table: Table, column: int, decimal_mark: str, allow_invalid: bool) -> Array:
    """Return a vector, or a matrix for a list column, with NaN for each non-numeric cell."""
    name = table.column_names[column]
    column_type = table.column_types[column]
    float_type = "FLOAT" if column_type.startswith("FLOAT") else "DOUBLE"
    cell = f"c{column}"
    if column_type.endswith("]"):
        min_length, max_length = table.fetch_row(
            f"SELECT min(coalesce(len({cell}), 0)), max(len({cell})) FROM cells"
        )
        if min_length != max_length:
            raise ValueError(
                f"Column {name!r} has lists of {min_length} to {max_length} numbers. "
                f"Pass --ignore {name!r}."
            )
        values = table.fetch_column(f"unnest({cell})::{float_type}")
        return np.ma.filled(values, np.nan).reshape(-1, max_length)
    if column_type == "VARCHAR":
        # A thousands separator is valid only between groups of three digits.
        separator = _THOUSANDS_SEPARATORS[decimal_mark]
        digits = f"replace({cell}, '{separator}', '')"
        normalized = digits if decimal_mark == "." else f"replace({digits}, ',', '.')"
        cell = f"""CASE WHEN NOT contains({cell}, '{separator}')
            OR regexp_full_match(trim({cell}), '{_GROUPED_NUMBERS[decimal_mark]}')
            THEN {normalized} END"""
    number = f"TRY_CAST({cell} AS {float_type})"
    values = np.ma.filled(table.fetch_column(number), np.nan)
    if not allow_invalid and not np.isfinite(values).all():
        row_number, value = table.find_first_row(column, f"NOT coalesce(isfinite({number}), false)")
        cause = (
            f"{value!r} is not a number" if value and str(value).strip() else "the cell is empty"
        )
        raise ValueError(
            f"Column {name!r}, row {row_number}: {cause}. "
            f"Pass --skip-bad-rows or --ignore {name!r}."
        )
    return values


def _check_footer(table: Table, X: Array) -> None:
    """Raise if, in most columns, the last row is the sum of the other rows."""
    # The first 1,000 rows rule out most tables without a pass over X.
    if len(X) > 4 and (np.abs(X[-1]) > np.nan_to_num(np.abs(X[:-1][:1000])).max(axis=0)).any():
        sums = np.nansum(X[:-1], axis=0)
        max_abs = np.nanmax(np.abs(X[:-1]), axis=0, initial=0)
        is_total = np.isclose(X[-1], sums, rtol=1e-4) & (np.abs(sums) > max_abs)
        if 2 * is_total.sum() > len(is_total):
            raise ValueError(
                f"The last row of {table.path} holds column totals. "
                "Pass --footer 1 to drop it, or --footer 0 to keep it."
            )
