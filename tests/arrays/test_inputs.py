import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpucluster
from gpucluster import KMeans, pairwise_distances
from gpucluster._arrays.cuda_runtime import get_cuda_error
from gpucluster._arrays.settings import settings
from tests.support.data import make_samples

X = np.round(make_samples("blobs", 200, 4) * 5 + 100)


def make_misaligned_copy(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


CONVERTERS = {
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(np.repeat(rows, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda rows: rows[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda rows: np.lib.stride_tricks.as_strided(rows.copy(), writeable=False),
    "misaligned": make_misaligned_copy,
    "big-endian": lambda rows: rows.astype(">f8"),
    "integers": lambda rows: rows.astype(np.int16),
    "objects": lambda rows: rows.astype(object),
    "masked": np.ma.masked_array,
    "lists": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "nullable": lambda rows: pd.DataFrame(rows).astype("Int64"),
    "polars": lambda rows: pytest.importorskip("polars").DataFrame(rows),
}


@pytest.mark.parametrize("kernels", ["portable", "tuned"])
@pytest.mark.parametrize("input_type", CONVERTERS)
def test_results_are_independent_of_input_type(input_type, kernels):
    data = CONVERTERS[input_type](X)
    with gpucluster.config(kernels=kernels):
        model = KMeans(5, random_state=0).fit(data)
        expected = KMeans(5, random_state=0).fit(X)
        assert type(model.labels_) is np.ndarray
        assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
        assert_array_equal(model.predict(data), expected.labels_)
        assert_array_equal(pairwise_distances(data), pairwise_distances(X))
    assert_array_equal(np.asarray(data, float), X)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
def test_tensor_input_returns_tensors_on_same_device(dtype, device):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X, device=device).to(getattr(torch, dtype))
    tensor.requires_grad_(dtype == "float32")
    model = KMeans(5, random_state=0).fit(tensor, sample_weight=torch.ones(len(X), device=device))
    results = (
        model.labels_,
        model.cluster_centers_,
        model.predict(tensor),
        pairwise_distances(tensor),
    )
    assert all(torch.is_tensor(result) and result.device == tensor.device for result in results)
    assert_array_equal(model.labels_.cpu(), KMeans(5, random_state=0).fit(X).labels_)
    assert_array_equal(model.predict(X), model.labels_.cpu())


@pytest.mark.gpu
def test_numpy_input_returns_numpy_arrays_from_gpu():
    model = KMeans(5, random_state=0, device="cuda").fit(X)
    assert model.device_.startswith("cuda:") and model.kernels_ == "cuda"
    assert_array_equal(model.labels_, KMeans(5, random_state=0, device="cpu").fit(X).labels_)
    assert type(model.labels_) is type(model.transform(X)) is np.ndarray


@pytest.mark.skipif(get_cuda_error() is None, reason="there is a GPU")
def test_missing_gpu_error_names_extras_to_install():
    with pytest.raises(RuntimeError, match="'cuda12' or 'cuda13' extra"):
        KMeans(2, device="cuda").fit(X)
    assert KMeans(2).fit(X).device_ == "cpu"


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "a value too large")]
)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_invalid_value_error_reports_first_row_and_column(backend, value, message, metric):
    rows = np.tile(X, (10, 1))
    rows[[1234, 1900], [2, 0]] = value
    with (
        gpucluster.config(memory="50kB"),
        pytest.raises(ValueError, match=f"{message}.* row 1234, column 2"),
    ):
        KMeans(2, metric=metric).fit(backend.put(rows))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.empty((0, 3)), "X is empty"),
        ([], "2D array"),
        (X[:, 0], "Reshape your data"),
        (X[None], r"shape \(1, 200, 4\)"),
        ([[1, 2], [3]], "rows of equal length"),
        (X + 1j, "Complex data"),
        (X.astype("datetime64[s]"), "Only numbers"),
        (np.ma.masked_greater(X, 0), "NaN, first in row 0"),
        (pd.DataFrame({"age": [1, 2], "town": ["3", "Oslo"]}), "'Oslo' in row 1, column 'town'"),
        (pd.DataFrame({"a": [1, 2], "b": [1, None]}, dtype="Int64"), "row 1, column"),
    ],
)
def test_invalid_input_raises(data, message):
    with pytest.raises(ValueError, match=message):
        KMeans(1).fit(data)


def test_unsupported_sparse_input_raises():
    with pytest.raises(TypeError, match="sparse"):
        gpucluster.GaussianMixture().fit(scipy.sparse.eye_array(3))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], r"must have shape \(3,\)"),
        ([1, -1, 1], "negative, first in row 1"),
        ([0, 0, 0], "non-zero"),
        ([1, 1, np.nan], "NaN"),
    ],
)
def test_invalid_sample_weight_raises(weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(1).fit(X[:3], sample_weight=weights)


def test_reordered_columns_raise():
    dataframe = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        KMeans(2).fit(dataframe).predict(dataframe[list("bacd")])


def test_config_parses_restores_and_validates_settings():
    with gpucluster.config(memory="1.5 GiB", threads=3):
        assert (settings.memory, settings.threads) == (3 * 2**29, 3)
    assert (settings.memory, settings.threads) == (None, None)
    for options in ({"memory": "lots"}, {"memory": -1}, {"threads": 0}, {"kernels": "fast"}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            gpucluster.config(**options)


@pytest.mark.parametrize("columns", [["lon", "lat"], ["pickup_longitude", "y"], ["x", "Latitude"]])
def test_longitude_before_latitude_raises(columns):
    dataframe = pd.DataFrame([[10.0, 60], [11, 60]], columns=columns)
    for function in (
        gpucluster.DBSCAN(metric="geo").fit,
        lambda X: pairwise_distances(X, metric="geo"),
    ):
        with pytest.raises(ValueError, match="takes latitude, then longitude, but the columns"):
            function(dataframe)
    distance = pairwise_distances(dataframe[columns[::-1]], metric="geo")[0, 1]
    assert distance == pytest.approx(55_597, abs=1)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_missing_string_raises(missing):
    with pytest.raises(ValueError, match=f"has {missing} in row 1"):
        pairwise_distances(["1" * len(str(missing)), missing], metric="hamming_count")
