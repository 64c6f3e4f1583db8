import numpy as np
import pytest
import scipy.ndimage
import skimage.color
import skimage.data
import skimage.measure
import skimage.segmentation
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_sample_image

import gpucluster
from gpucluster import slic
from gpucluster.segmentation._color import apply_gaussian_blur, make_color_planes

CHINA, FLOWER = (load_sample_image(name) for name in ("china.jpg", "flower.jpg"))


def assert_connected(labels):
    n_components = skimage.measure.label(labels, connectivity=1).max()
    assert n_components == labels.max() == len(set(labels[labels > 0]))


def compute_color_error(labels, image):
    channels = image.reshape(labels.size, -1).T.astype(float)
    labels = np.unique(labels, return_inverse=True)[1].ravel()
    return sum(
        np.mean((channel - (np.bincount(labels, channel) / np.bincount(labels))[labels]) ** 2)
        for channel in channels
    )


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (CHINA, {"n_segments": 400}),
        (FLOWER, {"n_segments": 100}),
        (FLOWER, {"n_segments": 1500, "compactness": 30, "sigma": 1}),
        (CHINA[..., 1], {"n_segments": 300, "compactness": 0.2, "channel_axis": None}),
        (
            np.stack([FLOWER[offset : offset + 240 : 4, 200:440:4, 0] for offset in range(40)]),
            {"compactness": 0.2, "channel_axis": None},
        ),
    ],
    ids=["china", "flower", "fine", "grayscale", "volume"],
)
def test_color_error_does_not_exceed_scikit_image(fast_backend, image, options):
    actual = fast_backend.call(slic, image, **options)
    expected = skimage.segmentation.slic(image, **options)
    assert_connected(actual)
    assert actual.shape == expected.shape
    assert 0.6 < actual.max() / options.get("n_segments", 100) < 1.15
    assert compute_color_error(actual, image) <= compute_color_error(expected, image)


def test_segment_boundaries_align_with_sharp_edges(backend):
    image = np.zeros((30, 41, 3), np.uint8)
    image[:13, :, 0] = 255
    image[:, 17:, 2] = 255
    labels = backend.call(slic, image, 6, sigma=0.1, start_label=0, min_size_factor=0.1)
    assert labels.min() == 0 and compute_color_error(labels, image) == 0


def test_mask_with_isolated_component_is_fully_labeled(backend):
    image = CHINA[:240:4, :320:4].astype(float)
    mask = np.zeros((60, 80), bool)
    mask[5:40, 5:50] = mask[57, 76:78] = True
    image[~mask] = np.nan
    labels = backend.get(slic(backend.put(image), 12, mask=backend.put(mask)))
    assert_array_equal(labels > 0, mask)
    assert_connected(labels)
    assert 8 <= labels.max() <= 14


def test_spacing_makes_segments_square_in_physical_units():
    labels = slic(np.zeros((20, 160)), 8, spacing=(4, 1))
    side_lengths = [np.ptp(np.argwhere(labels == label), axis=0) + 1 for label in range(1, 9)]
    assert_allclose(side_lengths, [[10, 40]] * 8, 0.03)


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (3, 200), (7, 7)])
def test_degenerate_image_shapes_produce_connected_segments(shape):
    labels = slic(np.random.default_rng(0).random(shape), 20)
    assert labels.shape == shape and labels.max() <= 22
    assert_connected(labels)


def test_labels_are_independent_of_channel_axis_threads_and_memory_budget():
    expected = slic(FLOWER, 50)
    with gpucluster.config(threads=3, memory="4MB"):
        assert_array_equal(slic(np.moveaxis(FLOWER, -1, 0), 50, channel_axis=0), expected)


def test_lab_conversion_and_gaussian_blur_match_references():
    planes = make_color_planes(CHINA[::9, ::9].reshape(-1, 3), 0, 255, to_lab=True)
    assert_allclose(planes.T, skimage.color.rgb2lab(CHINA[::9, ::9]).reshape(-1, 3), atol=2e-3)
    volume = planes.reshape(3, 1, 48, 72)
    assert_allclose(
        apply_gaussian_blur(volume, np.array([0, 1.5, 30])),
        scipy.ndimage.gaussian_filter(volume, [0, 0, 1.5, 30]),
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": np.zeros(5)}, "2 or 3 axes"),
        ({"image": np.full((4, 4), np.nan)}, "NaN"),
        ({"mask": np.ones((2, 2))}, "mask must"),
        ({"slic_zero": True}, "slic_zero"),
        ({"spacing": [1, 2, 3]}, "spacing must"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        slic(**{"image": np.zeros((4, 4, 3))} | options)


@pytest.mark.parametrize("n_segments", [14, 50])
def test_backends_agree_for_small_n_segments(n_segments):
    results = []
    for kernels in ("portable", "tuned"):
        with gpucluster.config(kernels=kernels):
            results.append(slic(CHINA[::4, ::4], n_segments))
    assert_array_equal(*results)
