"""`load` refuses a damaged or inconsistent file, and never misreads one."""

import io
import json
import zipfile

import numpy as np
import pytest

import gpucluster
from gpucluster import load, save
from tests.support.saved_models import (
    DIRECTORY,
    MODELS,
    SAMPLES,
    assert_same_results,
    collect_results,
)


def read_arrays(version, name):
    with np.load(DIRECTORY / str(version) / f"{name}.npz") as archive:
        return dict(archive)


def assert_refused(path, arrays, message="is damaged"):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_flipped_bit_or_a_truncation_is_never_misread(tmp_path):
    path = tmp_path / "model"
    model = gpucluster.NearestNeighbors(2).fit(SAMPLES)
    expected = collect_results(model, SAMPLES)
    save(model, path)
    content = path.read_bytes()
    variants = [content[:length] for length in (0, 10, len(content) // 2, len(content) - 1)]
    for offset, byte in enumerate(content):
        variants.append(content[:offset] + bytes([byte ^ 1 << offset % 8]) + content[offset + 1 :])
    n_refused = 0
    for variant in variants:
        path.write_bytes(variant)
        try:
            loaded = load(path)
        except ValueError as error:
            n_refused += 1
            assert "is damaged" in str(error)
        else:
            assert_same_results(collect_results(loaded, SAMPLES), expected)
    assert n_refused > len(variants) * 0.8


def test_a_smaller_shape_in_a_large_arrays_header_is_refused(tmp_path):
    """A reader that stopped at the declared size would never verify the checksum."""
    save(gpucluster.NearestNeighbors().fit(np.zeros((3000, 3))), path := tmp_path / "model")
    path.write_bytes(path.read_bytes().replace(b"(3000, 3)", b"(3000, 2)"))
    with pytest.raises(ValueError, match="is damaged"):
        load(path)


def test_a_header_that_declares_terabytes_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (2 * 10**12, 2)}
    )
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("manifest.npy", header.getvalue())
    with pytest.raises(ValueError, match="does not match its size"):
        load(tmp_path / "model")


# Arrays whose length nothing else in the model determines.
FREE_LENGTHS = (
    "optics/model.cluster_hierarchy_",
    "dbscan/model.labels_",
    "kmeans/model.labels_",
    "kmeans-cosine/model.labels_",
    "minibatch/model.labels_",
    "isodata/model.labels_",
    "leader/model.labels_",
    "maxmin/model.labels_",
    "scaled/model.kmeans.labels_",
)


@pytest.mark.parametrize("name", MODELS)
def test_every_truncated_array_is_refused(name, tmp_path):
    arrays = read_arrays(2, name)
    keys = [key for key in arrays if key != "manifest" and f"{name}/{key}" not in FREE_LENGTHS]
    for key in keys:
        assert_refused(
            tmp_path / "model.npz",
            arrays | {key: arrays[key][:-1] if len(arrays[key]) > 2 else arrays[key][:0]},
        )
    assert keys


@pytest.mark.parametrize("value", [-2, 10**6])
@pytest.mark.parametrize("name", MODELS)
def test_every_index_out_of_range_is_refused(name, value, tmp_path):
    arrays = read_arrays(2, name)
    for key, array in arrays.items():
        if array.dtype.kind == "i" and (name, key, value) != ("dbscan", "model.labels_", 10**6):
            damaged = array.copy()
            damaged.flat[-1] = value
            assert_refused(tmp_path / "model.npz", arrays | {key: damaged})


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["agglomerative", "divisive", "hdbscan"])
@pytest.mark.parametrize(
    ("column", "value"), [(0, -1), (1, 46), (1, 1e9), (0, np.nan), (0, 0.5), (3, 99), (None, None)]
)
def test_an_invalid_linkage_is_refused(version, name, column, value, tmp_path):
    arrays = read_arrays(version, name)
    if column is None:
        arrays["model.linkage_"] = arrays["model.linkage_"][:-3]
    else:
        arrays["model.linkage_"][-1, column] = value
    assert_refused(tmp_path / "model.npz", arrays, "linkage_|n_samples")


@pytest.mark.parametrize("last_offset", [-2, 0])
def test_a_descending_indptr_is_refused_before_scipy_reads_it(last_offset, tmp_path):
    arrays = read_arrays(2, "kneighbors-sparse")
    arrays["model.samples.2"][-1] = last_offset
    assert_refused(tmp_path / "model.npz", arrays, "indptr must ascend")


def test_cut_refuses_a_linkage_that_was_edited():
    model = gpucluster.AgglomerativeClustering().fit(SAMPLES)
    model.linkage_[-1, 0] = 10**6
    with pytest.raises(ValueError, match="not a valid linkage"):
        model.cut(3)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"version": 99}, "format version 99.*upgrade"),
        ({"version": 1, "model": {"estimator": ["Popen", {}]}}, "not a gpucluster model"),
        ({"version": 2, "model": {"estimator": {"class": "config"}}}, "not a class that can be"),
        ({"version": 2, "model": 5}, "not a gpucluster model"),
    ],
)
def test_newer_and_unrelated_files_are_refused(tmp_path, manifest, message):
    arrays = {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
    assert_refused(tmp_path / "model.npz", arrays, message)


def test_format_1_keeps_attributes_that_are_stale_or_the_users_own(tmp_path):
    arrays = read_arrays(1, "kmeans")
    manifest = json.loads(arrays["manifest"].tobytes())
    manifest["model"]["estimator"][1]["description"] = "by region"
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    arrays["model.labels_"] += 100
    np.savez(tmp_path / "model.npz", **arrays)
    model = load(tmp_path / "model.npz")
    assert (model.description, model.labels_.min()) == ("by region", 100)
