"""Each variant of a table gives the clean file's labels, or an error that names the cause."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpucluster import KMeans
from gpucluster.cli._main import main
from tests.support.data import make_samples

X = (make_samples("blobs", 40, 2, n_centers=3) * [1, 500] + [20, 9000]).round(2)
HEADER = ["customer_id", "name", "visits", "spend"]
BODY = [[f"{7 * row + 3:05}", f"n{row}", f"{a:.2f}", f"{b:.2f}"] for row, (a, b) in enumerate(X)]
EXPECTED_LABELS = KMeans(3, random_state=0).fit_predict(X).tolist()


def make_csv(header=HEADER, body=BODY, separator=","):
    return "".join(separator.join(row) + "\n" for row in [header, *body] if row)


def replace_cell(row, column, cell):
    body = [list(cells) for cells in BODY]
    body[row - 1][column] = cell
    return make_csv(body=body)


def format_spend(formatter):
    return [[*row[:3], formatter(float(row[3]))] for row in BODY]


@pytest.fixture
def run_kmeans(tmp_path, capsys):
    """Return a function that returns the summary and output rows, or the error message."""

    def run_on_file(content, *arguments, name="in.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        output = tmp_path / "out.tsv"
        exit_status = main(
            ["kmeans", str(tmp_path / name), "-k3", "--json", "-o", str(output), *arguments]
        )
        captured = capsys.readouterr()
        if exit_status:
            assert captured.err.count("\n") == 1
            assert not output.exists()
            return captured.err
        with output.open(encoding="utf-8", newline="") as file:
            return json.loads(captured.out), list(csv.reader(file, delimiter="\t"))

    return run_on_file


VALID_FILES = {
    "clean": make_csv(),
    "semicolons": make_csv(separator=";"),
    "tabs": make_csv(separator="\t"),
    "decimal commas": make_csv(separator=";").replace(".", ","),
    "decimal commas, no header": make_csv(None, [row[2:] for row in BODY], ";").replace(".", ","),
    "quoted decimal commas": make_csv(
        body=[[f'"{cell}"'.replace(".", ",") for cell in row] for row in BODY]
    ),
    "thousands": make_csv(body=format_spend(lambda value: f'"{value:,.2f}"')),
    "byte-order mark": "\ufeff" + make_csv(),
    "CRLF": make_csv().replace("\n", "\r\n"),
    "title": "Customers of 2026\n\n" + make_csv(),
    "padded title": "Customers,,,\n,,,\n" + make_csv(),
    "empty rows": make_csv().replace("\n00038", "\n\n,,,\n00038") + "\n\n",
    "whitespace line": make_csv().replace("\n00038", "\n   \n00038"),
    "no header": make_csv(None),
    "Chinese": make_csv(["客户编号", "姓名", "次数", "金额"]),
    "spaces": make_csv(separator=", "),
    "trailing separator": make_csv().replace("\n", ",\n"),
    "pandas index": make_csv(["", *HEADER], [[str(index), *row] for index, row in enumerate(BODY)]),
    "hash and quotes": replace_cell(5, 0, "00031")
    .replace("n4,", '"#4 ""a"", b\nc",')
    .replace("n7,", "'n7,"),
    "duplicate and SQL names": make_csv(["id", "a", '"x""; DROP TABLE cells; --"', "a"]),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_labels_match_clean_file(run_kmeans, name):
    summary, rows = run_kmeans(VALID_FILES[name], name="my [data]*.csv")
    assert len(summary["columns"]) == 2
    assert rows[0][-1] == "cluster"
    assert [int(row[-1]) for row in rows[1:]] == EXPECTED_LABELS


def test_output_preserves_cell_text(run_kmeans):
    header = ["", "a", "a", "cluster"]
    body = [[row[0], "=1+1", row[2] + "0", "+" + row[3]] for row in BODY]
    _, rows = run_kmeans(make_csv(header, body), "--columns", "3,4")
    assert [row[:-1] for row in rows] == [header, *body]
    assert rows[0][-1] == "cluster_2"


@pytest.mark.parametrize(
    ("content", "message", "resolving_options"),
    [
        (
            replace_cell(7, 3, "unknown"),
            "Column 'spend', row 7: 'unknown' is not a number. Pass --skip-bad-rows",
            ["--skip-bad-rows"],
        ),
        (
            replace_cell(1, 2, ""),
            "Column 'visits', row 1: the cell is empty",
            ["--ignore", "visits"],
        ),
        (replace_cell(9, 2, "NaN"), "row 9: 'NaN' is not a number", ["--skip-bad-rows"]),
        (
            replace_cell(3, 3, '"12,5"'),
            "Column 'spend', row 3: the decimal mark in '12,5' is ambiguous",
            ["--decimal", ".", "--skip-bad-rows"],
        ),
        (
            make_csv(["a", "b"], [[str(n % 7), f"{n + 1},{n:03}"] for n in range(30)], ";"),
            "Column 'b', row 1: the decimal mark in '1,000' is ambiguous",
            ["--decimal", ","],
        ),
        (
            make_csv(body=format_spend(lambda value: f"${value:.2f}")),
            "Column 'spend', row 1: '$",
            ["--ignore", "spend"],
        ),
        (
            make_csv(["x"], [[row[2].replace(".", ",")] for row in BODY]),
            "decimal mark",
            ["--separator", ";"],
        ),
        (
            make_csv(["2020", "2021"], [row[2:] for row in BODY]),
            "Pass --header or --no-header",
            ["--header"],
        ),
        (
            make_csv(None, [["unknown", "1.5"], *(row[2:] for row in BODY)]),
            "--header or --no-header",
            ["--no-header", "--skip-bad-rows"],
        ),
        (
            make_csv(["member", "x"], [[str(1000 + 7 * n), row[2]] for n, row in enumerate(BODY)]),
            "'member' may be an identifier",
            ["--ignore", "member"],
        ),
        (
            make_csv() + "Total,,{:.2f},{:.2f}\n".format(*X.sum(axis=0)),
            "Pass --footer 1",
            ["--footer", "1"],
        ),
        (
            make_csv().replace("n3,", "né,").encode("latin-1"),
            "in.csv has an invalid encoding",
            ["--encoding", "latin-1"],
        ),
        (make_csv().encode("utf-16"), "in.csv has an invalid encoding", ["--encoding", "utf-16"]),
        (replace_cell(20, 3, "1,2"), "has more fields than the table's 4", None),
        (replace_cell(20, 1, '"open'), "quotation mark", None),
        (make_csv().replace("\n", "\r\n", 9), "in.csv. Check for mixed line endings", None),
        (make_csv(body=[]), "has no rows", None),
        ("", "is empty", None),
        ("a,b\nx,y\nz,w\n", "no feature columns", None),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_ambiguous_or_malformed_input_is_an_error(run_kmeans, content, message, resolving_options):
    assert message in run_kmeans(content)
    if resolving_options:
        assert len(run_kmeans(content, *resolving_options)[1]) in (31, 41, 42)


def test_wrong_encoding_option_reports_duckdb_error(run_kmeans):
    content = replace_cell(3, 1, "€").encode("cp1252")
    assert "not latin-1 encoded" in run_kmeans(content, "--encoding", "latin-1")


def test_skipped_rows_are_written_unlabeled(run_kmeans):
    summary, rows = run_kmeans(replace_cell(7, 3, "?"), "--skip-bad-rows")
    assert summary["bad_rows"] == 1
    assert [index for index, row in enumerate(rows) if not row[-1]] == [7]


@pytest.mark.parametrize(
    "name", ["id", "CustomerID", "order no", "zip", "Unnamed: 0", "编号", "cluster"]
)
def test_identifiers_are_not_features(run_kmeans, name):
    summary, _ = run_kmeans(
        make_csv(
            ["x", name, "paid"], [[row[2], str(n * n % 41), row[3]] for n, row in enumerate(BODY)]
        )
    )
    assert summary["columns"] == ["x", "paid"]
    assert summary["not_used"] == {name: "an identifier"}


def test_parquet_keeps_types_and_reads_lists(tmp_path):
    table = pd.DataFrame({"id": range(40), "when": pd.Timestamp("2026-01-01"), "vector": list(X)})
    table.to_parquet(tmp_path / "in.parquet")
    output = tmp_path / "out.parquet"
    assert main(["kmeans", str(tmp_path / "in.parquet"), "-k3", "-o", str(output)]) == 0
    pd.testing.assert_frame_equal(pd.read_parquet(output), table.assign(cluster=EXPECTED_LABELS))


def test_npy_input_and_output(tmp_path):
    np.save(tmp_path / "in.npy", X)
    for output in ("out.npy", "out.csv"):
        assert main(["kmeans", str(tmp_path / "in.npy"), "-k3", "-o", str(tmp_path / output)]) == 0
    assert np.load(tmp_path / "out.npy").tolist() == EXPECTED_LABELS
    assert_array_equal(pd.read_csv(tmp_path / "out.csv"), np.column_stack([X, EXPECTED_LABELS]))
