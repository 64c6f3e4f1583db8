"""Split a photograph into superpixels, and quantize it to eight colors."""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_sample_image

import gpucluster

image = load_sample_image("flower.jpg")
segments = gpucluster.slic(image, n_segments=200)
kmeans = gpucluster.KMeans(8, random_state=0).fit(image.reshape(-1, 3))
quantized = kmeans.cluster_centers_.round().astype(np.uint8)[kmeans.labels_]
print(f"{len(np.unique(quantized, axis=0))} colors, {segments.max()} superpixels")

figure, (left_ax, right_ax) = pyplot.subplots(1, 2, figsize=(12, 4), layout="constrained")
gpucluster.plot.segments(image, segments, ax=left_ax)
right_ax.imshow(quantized.reshape(image.shape))
right_ax.set_axis_off()
figure.savefig("images.png")
