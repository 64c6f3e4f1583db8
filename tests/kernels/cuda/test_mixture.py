"""The fused EM pass and queries agree with float64, in both kinds of arithmetic."""

from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import gpucluster
from gpucluster import GaussianMixture
from gpucluster._arrays.batches import Batch
from gpucluster._arrays.devices import to_host
from gpucluster.mixture._gaussians import FIXED_POINT_TOLERANCE, Gaussians, select_form
from gpucluster.mixture._responsibilities import _OneHotResponsibilities
from tests.mixture.test_gaussian_mixture import make_init_params
from tests.support.data import make_samples

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FAST_CAPABILITIES = "gpucluster._kernels.cuda.mixture.plans._FAST_FLOAT64_CAPABILITIES"
OUTPUT_NAMES = ("labels", "probabilities", "log_likelihoods")


def select_arithmetic(uses_digits):
    return mock.patch(FAST_CAPABILITIES, () if uses_digits else range(1000))


@pytest.fixture(params=[False, True], ids=["float64", "digits"])
def uses_digits(request, cuda_backend):
    from gpucluster._kernels.cuda import launcher

    if request.param and launcher.get_capability() < 80:
        pytest.skip("needs int8 tensor cores")
    with select_arithmetic(request.param):
        yield request.param


@pytest.fixture
def plans(cuda_backend, monkeypatch):
    """Return the list of the plans of all passes."""
    from gpucluster._kernels.cuda.mixture import steps

    def record_plan(*arguments, **options):
        recorded.append(make_plan(*arguments, **options))
        return recorded[-1]

    recorded = []
    make_plan = steps.make_plan
    monkeypatch.setattr(steps, "make_plan", record_plan)
    return recorded


def make_problem(device, n_samples, n_features, n_components, is_full):
    """Return samples whose features have unequal scales, their batch, and an expanded form."""
    generator = np.random.default_rng(0)
    scales = 10.0 ** generator.integers(-3, 4, n_features)
    X = (generator.normal(5, 1.5, (n_samples, n_features)) * scales).astype(np.float32)
    factors = generator.uniform(0.5, 1, (n_components, n_features)) / scales
    if is_full:
        noise = np.triu(generator.normal(0, 0.1, (n_components, n_features, n_features)), 1)
        factors = factors[:, :, None] * (np.eye(n_features) + noise)
    weights = generator.dirichlet(np.full(n_components, 9))
    model = Gaussians(weights, X[:n_components].astype(float), factors)
    return X, Batch(device.put(X), None, 0, device, None), select_form(model, device)


def compute_log_densities(X, model):
    differences = X[:, None, :] - model.means
    subscripts = "nki,kij->nkj" if model.is_full else "nki,ki->nki"
    whitened = np.einsum(subscripts, differences, model.factors)
    return model.log_scales - (whitened**2).sum(axis=2) / 2


def assert_moments_match(totals, X, form, responsibilities):
    factors = np.column_stack([np.ones(len(X)), X - form.pivots])
    monomials = factors[:, form.pairs].prod(axis=1)
    scales = np.abs(monomials).max(axis=0)
    actual = totals[: form.host_coefficients.size].reshape(responsibilities.shape[1], -1)
    assert_allclose(actual / scales, responsibilities.T @ monomials / scales, 0, 1e-9)


def launch_kernels(device):
    from gpucluster._kernels import cuda

    for uses_digits in (False, True):
        X, batch, form = make_problem(device, 20, 2, 17, is_full=True)
        labels = device.put(np.zeros(len(X), np.int32))
        with select_arithmetic(uses_digits):
            cuda.compute_batch_moments(batch, form, None)
            init = mock.Mock(return_value=_OneHotResponsibilities(labels, 17))
            cuda.compute_batch_moments(batch, form, init)
            for name in OUTPUT_NAMES:
                cuda.evaluate_mixture(batch, form, name)


@pytest.mark.parametrize(
    "shape",
    [
        (140, 7, 5, True),
        (259, 1, 1, False),
        *(
            pytest.param(shape, marks=pytest.mark.gpu)
            for shape in [(1300, 16, 37, True), (300, 100, 3, False), (200, 2, 150, True)]
        ),
    ],
    ids=str,
)
def test_pass_and_queries_match_brute_force(cuda_backend, uses_digits, plans, shape):
    from gpucluster._kernels import cuda

    X, batch, form = make_problem(cuda_backend.device, *shape)
    log_densities = compute_log_densities(X, form.model)
    log_likelihoods = logsumexp(log_densities, axis=1)
    responsibilities = softmax(log_densities, axis=1)
    totals = cuda.compute_batch_moments(batch, form, None)
    assert_moments_match(totals, X, form, responsibilities)
    assert totals[form.host_coefficients.size] == pytest.approx(log_likelihoods.sum(), 1e-10)
    outputs = [to_host(cuda.evaluate_mixture(batch, form, name)) for name in OUTPUT_NAMES]
    assert_array_equal(outputs[0], log_densities.argmax(axis=1))
    assert_allclose(outputs[1], responsibilities, 1e-9, 1e-300)
    assert_allclose(outputs[2], log_likelihoods, 0, 1e-9)
    assert [plan.uses_digits for plan in plans] == [uses_digits] * 4


def test_initial_responsibilities_are_summed_over_blocks(cuda_backend, uses_digits):
    from gpucluster._kernels import cuda

    device = cuda_backend.device
    X, batch, form = make_problem(device, 270, 2, 3, is_full=True)
    labels = np.arange(len(X), dtype=np.int32) % 3
    draws = np.random.default_rng(0).dirichlet(np.ones(3), len(X))
    cases = [
        (_OneHotResponsibilities(device.put(labels), 3), np.eye(3)[labels]),
        (lambda start, stop: device.put(draws[start:stop]).T, draws),
    ]
    for get_initial, expected in cases:
        with gpucluster.config(memory=1):  # one tile in each block
            totals = cuda.compute_batch_moments(batch, form, mock.Mock(return_value=get_initial))
        assert_moments_match(totals, X, form, expected)


def test_identical_components_tie_to_lowest_index(cuda_backend, uses_digits):
    from gpucluster._kernels import cuda

    device = cuda_backend.device
    model = Gaussians(np.full(7, 1 / 7), np.array([[9.0], *[[0]] * 6]), np.ones((7, 1)))
    batch = Batch(device.put(np.array([[0], [9]], np.float32)), None, 0, device, None)
    assert cuda.evaluate_mixture(batch, select_form(model, device), "labels").tolist() == [1, 0]


@pytest.mark.parametrize("uses_digits", [True], indirect=True)
@pytest.mark.parametrize("top_digit", [0, 126])
def test_digit_product_error_approaches_its_bound(cuda_backend, uses_digits, top_digit):
    """The low digits are -128, and the right operand rounds down, so that the errors add up."""
    from gpucluster._kernels.cuda.launcher import launch
    from gpucluster._kernels.cuda.mixture import products
    from gpucluster._kernels.cuda.mixture.expectation import Basis, Scratch
    from gpucluster._kernels.cuda.mixture.moments import sum_moments

    put = cuda_backend.put
    tile_size = products.TILE_SAMPLES.value
    right = 126 * 2**40 - 0x8080808080 + 0.49
    left = (top_digit * 2**48 + 2**40 - 0x8080808080) / 256
    n_tiles = 1 if cuda_backend.name == "interpreted" else products.MAX_TERMS // tile_size
    factors = np.tile([[1], [right]], (n_tiles, 1, tile_size))
    words = products.encode_coefficients(np.full(tile_size * n_tiles, left))
    scratch = Scratch(put(factors), put(words), None)
    basis = Basis(put(np.zeros(1)), put(np.array([[0], [1]], np.int32)), 2, 1, 1)
    out = put(np.zeros(1))
    tile = {"USE_DIGITS": True, "BLOCK_M": 32, "BLOCK_N": 16, "BLOCK_K": 32}
    counts = {"n_tiles": n_tiles, "tiles_per_range": n_tiles}
    launch(sum_moments, 1, basis=basis, scratch=scratch, out_ptr=out, **counts, **tile)
    n_terms = tile_size * n_tiles
    error = abs(Fraction(float(out[0])) - n_terms * Fraction(left) * Fraction(right) / 2**48)
    bound = products.bound_product_error(n_terms, n_terms * left / products.MAX_INTEGER)
    assert bound / 4 < error < bound


@pytest.mark.parametrize("uses_digits", [True], indirect=True)
@pytest.mark.parametrize(("spread", "expected_plans"), [(1, [True]), (1e-2, [True, False])])
def test_step_is_repeated_in_float64_if_a_component_narrows(
    cuda_backend, uses_digits, plans, spread, expected_plans
):
    X = np.random.default_rng(0).normal(size=(60, 2))
    X[1::2] = X[1::2] * spread + 4
    X[::2] -= 4
    X[2] = -100
    X = X.astype(np.float32)
    options = make_init_params(X, 2, "full") | {"max_iter": 1, "reg_covar": 0}
    actual = GaussianMixture(**options).fit(cuda_backend.put(X))
    expected = sklearn.mixture.GaussianMixture(**options).fit(X.astype(float))
    assert [plan.uses_digits for plan in plans] == expected_plans
    assert_allclose(to_host(actual.covariances_), expected.covariances_, FIXED_POINT_TOLERANCE)


@pytest.mark.parametrize("uses_digits", [True], indirect=True)
@pytest.mark.parametrize("cause", ["outlier", "zero weight", "float64"])
def test_query_uses_float64_if_digits_are_too_few(cuda_backend, uses_digits, plans, cause):
    from gpucluster._kernels import cuda

    device = cuda_backend.device
    X, _, form = make_problem(device, 20, 2, 3, is_full=False)
    X[-1] *= 1e6 if cause == "outlier" else 1
    form.model.weights[0] *= cause != "zero weight"
    batch = Batch(device.put(X, np.float64 if cause == "float64" else None), None, 0, device, None)
    actual = cuda.evaluate_mixture(batch, select_form(form.model, device), "log_likelihoods")
    assert not plans[0].uses_digits
    assert_allclose(to_host(actual), logsumexp(compute_log_densities(X, form.model), 1), 1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e-25), (0, 1e25)])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_float32_fit_matches_scikit_learn(
    cuda_backend, uses_digits, covariance_type, offset, scale
):
    X = (make_samples("blobs", 300, 3) * scale + offset).astype(np.float32)
    centered = X.astype(float) - offset

    def fit_model(model_type, rows, means):
        options = make_init_params(means, 3, covariance_type)
        options["precisions_init"] /= scale**2
        return model_type(**options, max_iter=4, tol=0, reg_covar=1e-6 * scale**2).fit(rows)

    actual, repeated = (fit_model(GaussianMixture, cuda_backend.put(X), X) for _ in range(2))
    expected = fit_model(sklearn.mixture.GaussianMixture, centered, centered)
    assert_array_equal(to_host(actual.covariances_), to_host(repeated.covariances_))
    assert_allclose(to_host(actual.means_) - offset, expected.means_, 0, 1e-8 * scale)
    assert_allclose(to_host(actual.covariances_), expected.covariances_, 0, 1e-8 * scale**2)
