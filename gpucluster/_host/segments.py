"""Split the labels of an image into connected components, and merge the small components."""

import numpy as np

from gpucluster._arrays import Array
from gpucluster._host import check_signals, compile_when_large, register_helper
from gpucluster._host.union_find import find_root, label_sets, unite_sets


@compile_when_large(lambda labels, *_: 12 * labels.size)
def connect_segments(labels: Array, colors: Array, min_size: float) -> Array:
    """Return flat labels, in order of first pixel, for `labels` of shape (depth, height, width).

    `colors` is (n_channels, n_pixels). A component of fewer than `min_size` pixels merges into the
    adjacent one of nearest mean color, if any. Pixels labeled -1 stay -1 and connect nothing.
    """
    _, height, width = labels.shape
    flat_labels = labels.ravel()
    # Run-length encode the last axis: a span is a maximal range of equal labels in one image row.
    span_ids = np.empty(labels.size, np.int64)
    n_spans = 0
    for row_start in range(0, labels.size, width):
        span_ids[row_start] = n_spans
        for pixel in range(row_start + 1, row_start + width):
            n_spans += flat_labels[pixel] != flat_labels[pixel - 1]
            span_ids[pixel] = n_spans
        n_spans += 1
    starts = np.full(n_spans + 1, labels.size)
    for pixel in range(labels.size - 1, -1, -1):
        starts[span_ids[pixel]] = pixel

    # Unite adjacent spans of equal label, and list those of different labels as `edges`.
    components = np.arange(n_spans)  # union-find parents, until `label_sets`
    edges = [(0, 0)][:0]  # an empty list whose type Numba can infer
    for span in range(n_spans):
        check_signals(span)
        start = starts[span]
        stop = starts[span + 1]
        if flat_labels[start] < 0:
            continue
        if start % width and flat_labels[start - 1] >= 0:
            edges.append((span - 1, span))
        for stride, has_previous in (
            (width, start // width % height > 0),
            (width * height, start >= width * height),
        ):
            if not has_previous:
                continue
            for other in range(span_ids[start - stride], span_ids[stop - 1 - stride] + 1):
                if flat_labels[starts[other]] == flat_labels[start]:
                    unite_sets(components, other, span)
                elif flat_labels[starts[other]] >= 0:
                    edges.append((other, span))

    n_components = label_sets(components)
    sizes = np.zeros(n_components)
    color_sums = np.zeros((n_components, len(colors)))
    for span in range(n_spans):
        sizes[components[span]] += starts[span + 1] - starts[span]
        for channel in range(len(colors)):
            total = 0.0
            for pixel in range(starts[span], starts[span + 1]):
                total += colors[channel, pixel]
            color_sums[components[span], channel] += total
    for edge, (left, right) in enumerate(edges):
        edges[edge] = (components[left], components[right])

    parents = _merge_small_components(edges, sizes, color_sums, min_size)
    root_labels = np.full(n_components, -1)
    n_labels = 0
    for span in range(n_spans):
        root = find_root(parents, components[span])
        if root_labels[root] < 0 and flat_labels[starts[span]] >= 0:
            root_labels[root] = n_labels
            n_labels += 1
        span_ids[starts[span] : starts[span + 1]] = root_labels[root]  # reused for the result
    return span_ids


@register_helper
def _merge_small_components(
    edges: list[tuple[int, int]], sizes: Array, sums: Array, min_size: float
) -> Array:
    """Merge components below `min_size` along `edges`, in rounds. Return union-find parents."""
    parents = np.arange(len(sizes))
    n_edges = len(edges)
    while n_edges:
        nearest = np.full(len(sizes), -1)
        min_rdists = np.full(len(sizes), np.inf)
        n_kept = 0
        for edge in range(n_edges):
            left = find_root(parents, edges[edge][0])
            right = find_root(parents, edges[edge][1])
            if left == right or min(sizes[left], sizes[right]) >= min_size:
                continue
            if n_kept and edges[n_kept - 1] == (left, right):
                continue
            edges[n_kept] = (left, right)
            n_kept += 1
            rdist = 0.0
            for channel in range(sums.shape[1]):
                difference = sums[left, channel] / sizes[left] - sums[right, channel] / sizes[right]
                rdist += difference**2
            for component, other in ((left, right), (right, left)):
                if rdist < min_rdists[component]:
                    nearest[component] = other
                    min_rdists[component] = rdist
        for component in range(len(sizes)):
            if nearest[component] >= 0:
                source = find_root(parents, component)
                target = find_root(parents, nearest[component])
                if source != target and sizes[source] < min_size:
                    parents[source] = target
                    sizes[target] += sizes[source]
                    for channel in range(sums.shape[1]):
                        sums[target, channel] += sums[source, channel]
        n_edges = n_kept
    return parents
