"""`segment`: split an image into superpixels, or quantize its colors."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from gpucluster import KMeans, plot, slic
from gpucluster._arrays import Array
from gpucluster._search.centroids import compute_group_means
from gpucluster.cli._options import add_method_options, get_method_arguments
from gpucluster.cli._outputs import (
    add_output_options,
    print_report,
    show_progress,
    stage_outputs,
    write_figure,
)


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "segment", help="Split an image into superpixels, or quantize its colors."
    )
    parser.add_argument("file", type=Path, help="an image")
    parser.add_argument(
        "-k",
        "--colors",
        "--colours",
        type=int,
        metavar="K",
        help="quantize to K colors with k-means, instead of running SLIC",
    )
    add_method_options(parser, slic)
    add_output_options(
        parser,
        (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".npy"),
        "write the image with each segment in its mean color; for .npy, the labels",
    )
    parser.set_defaults(run=_run_segment)


def _read_image(path: Path) -> tuple[Array, Any]:
    """Return the (height, width, n_channels) pixels in EXIF orientation, and any alpha channel."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path}: {error}") from None
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "F", "I", "I;16"):
        image = image.convert("RGB")
    return np.atleast_3d(np.asarray(image)), alpha


def _run_segment(options: argparse.Namespace) -> None:
    from PIL import Image

    with stage_outputs(options, options.file) as paths, show_progress(2) as start_step:
        start_step("segmenting")
        image, alpha = _read_image(options.file)
        height, width, n_channels = image.shape
        pixels = image.reshape(-1, n_channels).astype(np.float32)
        if options.colors is None:
            arguments = get_method_arguments(slic, options)
            # Gray levels are rescaled to [0, 1], about 1/100 of CIELAB's range.
            arguments.setdefault("compactness", 10 if n_channels == 3 else 0.1)
            labels = slic(image, start_label=0, **arguments)
        else:
            model = KMeans(options.colors, **get_method_arguments(KMeans, options))
            labels = model.fit_predict(pixels).reshape(height, width)

        start_step("writing")
        codes = np.unique(labels, return_inverse=True)[1].ravel()
        means = compute_group_means(pixels, codes, int(codes.max()) + 1)
        palette = (means if image.dtype.kind == "f" else means.round()).astype(image.dtype)
        quantized = palette[codes].reshape(image.shape)
        if "output" in paths and paths["output"].suffix.lower() == ".npy":
            with paths["output"].open("wb") as file:
                np.save(file, labels)
        elif "output" in paths:
            output_image = Image.fromarray(quantized if n_channels == 3 else quantized[..., 0])
            if alpha is not None and paths["output"].suffix.lower() not in (".jpg", ".jpeg"):
                output_image.putalpha(alpha)
            output_image.save(paths["output"])
        if "plot" in paths:
            with write_figure(paths["plot"], (10, 10 * np.clip(height / width, 0.2, 2))) as ax:
                if options.colors is None:
                    plot.segments(image, labels, ax=ax)
                else:
                    plot.segments(quantized, np.zeros_like(labels), ax=ax)
    summary = {
        "file": str(options.file),
        "pixels": f"{width} × {height}",
        "method": "SLIC" if options.colors is None else "KMeans",
        "segments": len(means),
    }
    # The --json keys are a stable interface, so they keep their British spelling.
    color_key, gray_key = ("colour", "grey") if options.json else ("color", "gray")
    channels = ["red", "green", "blue"] if n_channels == 3 else [gray_key]
    records = [
        {
            color_key: i,
            "pixels": n_pixels,
            "mean": dict(zip(channels, means[i].tolist(), strict=True)),
        }
        for i, n_pixels in enumerate(np.bincount(codes).tolist())
    ]
    print_report(options, summary, records if options.colors else [], "colours")
