"""Validation, help and command-line options all come from one declaration."""

import inspect
import pickle

import numpy as np
import pytest
from sklearn.base import clone

import gpucluster
from gpucluster._estimator.parameters import get_parameters
from tests.support.saved_models import CLASSES, SAMPLES

ESTIMATORS = [getattr(gpucluster, name) for name in gpucluster.__all__ if name[0].isupper()]
FUNCTIONS = [
    getattr(gpucluster, name)
    for name in gpucluster.__all__
    if name[0].islower() and name not in ("config", "load", "save", "plot")
]


@pytest.mark.parametrize("target", ESTIMATORS + FUNCTIONS, ids=lambda target: target.__name__)
def test_every_parameter_is_declared_and_documented(target):
    assert list(get_parameters(target)) == list(inspect.signature(target).parameters)
    assert "Annotated" not in str(inspect.signature(target))
    for parameter in get_parameters(target).values():
        assert f"\n{parameter.name}" in target.__doc__ and parameter.help.endswith(".")
        if parameter.constraints and parameter.default is not inspect.Parameter.empty:
            assert any(
                constraint.accepts(parameter.default) for constraint in parameter.constraints
            )


@pytest.mark.parametrize("estimator_class", ESTIMATORS, ids=lambda cls: cls.__name__)
def test_an_invalid_value_is_named_by_fit(estimator_class):
    for name, parameter in get_parameters(estimator_class).items():
        if parameter.constraints:
            model = pickle.loads(pickle.dumps(clone(estimator_class(**{name: "invalid"}))))
            with pytest.raises(ValueError, match=f"^{name} must be .*; got 'invalid'"):
                model.fit(SAMPLES, CLASSES)


def test_numpy_scalars_are_used_as_built_in_numbers_and_kept_as_given():
    X = np.random.default_rng(0).random((3000, 2))
    model = gpucluster.KMeans(np.uint8(200), max_iter=np.int8(3), random_state=np.uint8(1)).fit(X)
    assert model.inertia_ == gpucluster.KMeans(200, max_iter=3, random_state=1).fit(X).inertia_
    assert type(model.n_clusters) is np.uint8


def test_a_subclass_with_its_own_constructor_fits():
    class TwoMeans(gpucluster.KMeans):
        def __init__(self, tag="x"):
            super().__init__(2, random_state=0)
            self.tag = tag

    assert clone(TwoMeans()).fit(SAMPLES).cluster_centers_.shape == (2, 2)
