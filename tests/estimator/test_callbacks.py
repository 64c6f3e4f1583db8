"""scikit-learn's callbacks on our estimators."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpucluster
from tests.support.saved_models import CLASSES, MODELS, make_input

X = np.random.default_rng(0).random((500, 2))
ITERATIVE = [
    gpucluster.KMeans(8, init="random", n_init=1, tol=0, random_state=0),
    gpucluster.MiniBatchKMeans(8, batch_size=50, random_state=0),
    gpucluster.ISODATA(8, n_initial=2, random_state=0),
    gpucluster.GaussianMixture(4, tol=1e-5, max_iter=999, random_state=0),
]


class Recorder(FitCallback):
    def __init__(self, max_iterations=None):
        self.events = []
        self.predictions = []
        self.max_iterations = max_iterations

    def setup(self, estimator, context):
        self.events.append("setup")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context, *, X=None, fitted_estimator=None):
        self.events.append(f"end {context.task_name}")
        if context.task_name == "iteration":
            self.predictions.append(fitted_estimator.predict(X))
        return len(self.predictions) == self.max_iterations

    def teardown(self, estimator, context):
        self.events.append("teardown")


def count_iterations(model):
    return getattr(model, "n_steps_", model.n_iter_)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "scaled"])
def test_every_fit_is_a_task(name):
    recorder = Recorder()
    clone(MODELS[name]).set_callbacks(recorder).fit(make_input(name), CLASSES)
    assert recorder.events[:2] + recorder.events[-2:] == [
        "setup",
        "begin fit",
        "end fit",
        "teardown",
    ]


@pytest.mark.parametrize("model", ITERATIVE, ids=lambda model: type(model).__name__)
def test_every_iteration_is_a_task_with_a_usable_model(model):
    recorder = Recorder()
    actual = clone(model).set_callbacks(recorder).fit(X)
    assert recorder.events[3:-3] == ["begin iteration", "end iteration"] * count_iterations(actual)
    assert_array_equal(recorder.predictions[-1], actual.predict(X))
    assert_array_equal(actual.predict(X), clone(model).fit_predict(X))


@pytest.mark.filterwarnings("ignore:The mixture did not converge")
@pytest.mark.parametrize("model", ITERATIVE, ids=lambda model: type(model).__name__)
def test_a_callback_stops_a_fit(model):
    assert count_iterations(clone(model).set_callbacks(Recorder(max_iterations=2)).fit(X)) == 2


def test_callbacks_are_torn_down_after_an_error():
    recorder = Recorder()
    with pytest.raises(ValueError, match="NaN"):
        gpucluster.KMeans().set_callbacks(recorder).fit(X * np.nan)
    assert recorder.events[-1] == "teardown"


def test_the_progress_bar_propagates_through_a_pipeline(capsys):
    pipeline = make_pipeline(StandardScaler(), gpucluster.KMeans(3, n_init=2, random_state=0))
    pipeline.set_callbacks(ProgressBar()).fit(X)
    assert "KMeans" in capsys.readouterr().out


def test_the_scoring_monitor_sees_the_inertia_fall():
    monitor = ScoringMonitor(scoring_train=lambda model, X, y=None: model.score(X))
    model = clone(ITERATIVE[0]).set_callbacks(monitor).fit(X, np.zeros(len(X)))
    scores = [
        row["score"] for row in monitor.get_logs().train_scores if row["task_name"] == "iteration"
    ]
    assert scores == sorted(scores) and scores[-1] == pytest.approx(-model.inertia_)


def test_verbose_shows_progress_on_standard_error(capsys):
    gpucluster.KMeans(3, verbose=1).fit(X)
    output = capsys.readouterr()
    assert "KMeans" in output.err and not output.out
