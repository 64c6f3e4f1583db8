"""The examples in the docstrings and the manual run as they are written."""

import doctest
import re

import matplotlib
import pytest

import gpucluster
from gpucluster._estimator.parameters import get_parameters
from tests.support.processes import ROOT

matplotlib.use("Agg")
PUBLIC_OBJECTS = [getattr(gpucluster, name) for name in gpucluster.__all__ if name != "plot"]
PUBLIC_OBJECTS += [getattr(gpucluster.plot, name) for name in gpucluster.plot.__all__]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(text, name):
    examples = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert results.attempted > 0 and results.failed == 0


@pytest.mark.parametrize("target", PUBLIC_OBJECTS, ids=lambda target: target.__name__)
def test_docstring_example(target):
    run_examples(target.__doc__, target.__name__)


def test_the_readmes_first_example_prints_what_it_says(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(
        r"^print\(.*  # (.*)", code, re.MULTILINE
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "name",
    [
        "ISODATA",
        "LeaderClustering",
        "MaxMinClustering",
        "DivisiveClustering",
        "MeanDistanceClassifier",
        "PrototypeClassifier",
        "choose_k",
    ],
)
def test_the_reference_lists_each_parameter_that_scikit_learn_lacks(name):
    text = (ROOT / "docs" / "reference.md").read_text()
    section = text.split(f"### `{name}`")[1].split("\n#")[0]
    for parameter in get_parameters(getattr(gpucluster, name)).values():
        if parameter.name not in ("X", "device", "verbose", "random_state", "metric_params"):
            assert f"| `{parameter.name}={parameter.default!r}` |".replace("'", '"') in section
