import re
import runpy

import pytest

from tests.support.processes import ROOT

EXPECTED_OUTPUT = {
    "customers": r"4 segments",
    "places": r"Paris, Berlin and the mid-Atlantic: \[ *(\d+) +\1 +-1\]",
    "text": r"6 topics",
    "images": r"8 colors",
}


@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
def test_example_prints_expected_output(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    runpy.run_path(str(path))
    assert re.search(EXPECTED_OUTPUT[path.stem], capsys.readouterr().out)
