"""Plots of clustering results. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np

import gpucluster
from gpucluster._arrays import Array
from gpucluster._arrays.constraints import Integer
from gpucluster._arrays.devices import HOST, get_device
from gpucluster._arrays.inputs import as_array, read_samples
from gpucluster._arrays.ops import take

__all__ = ["clusters", "dendrogram", "k_distance", "k_scores", "reachability", "segments"]

_NOISE_COLOR = (0.72, 0.72, 0.72)
_BOUNDARY_COLOR = (255, 230, 0)
_MAX_MARKERS = 20_000
_MAX_LEGEND_ENTRIES = 20


def _get_axes(ax: Any, figsize: tuple[float, float] = (8, 6), **subplot_options: Any) -> Any:
    """Return `ax` or, if it is None, the axes of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "gpucluster.plot requires Matplotlib. Install gpucluster's 'plot' extra."
        ) from None
    return pyplot.subplots(figsize=figsize, layout="constrained", **subplot_options)[1]


def _as_numpy(values: Any) -> Array:
    return HOST.put(as_array(values, "values"))


def _escape_mathtext(text: Any) -> str:
    return str(text).replace("$", r"\$")


def _get_colors(labels: Array) -> Array:
    """Return an RGB color for each label, with gray for noise (-1)."""
    from matplotlib import colormaps

    palette = np.array(colormaps["tab20"].colors)  # type: ignore[attr-defined]
    # Put the dark shades first, and drop the two grays.
    palette = np.delete(np.vstack([palette[::2], palette[1::2]]), [7, 17], axis=0)
    return np.vstack([palette, _NOISE_COLOR])[np.where(labels < 0, -1, labels % len(palette))]


def _subsample_rows(X: Array, max_samples: int) -> Array:
    """Return a seeded random subset of the rows of X, in order and on the same device."""
    indices = np.random.default_rng(0).choice(
        X.shape[0], min(X.shape[0], max_samples), replace=False
    )
    return take(X, get_device(X).put(np.sort(indices)))


def clusters(X: Any, labels: Any, *, names: Any = None, ax: Any = None) -> Any:
    """Plot the samples, colored by cluster.

    More than two features are projected on the first two principal components. More than 20,000
    samples are rasterized: a pixel has the color of one of its samples, and is darker the more
    samples it contains.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    labels : array-like of shape (n_samples,)
        The cluster or class of each sample. A negative integer marks noise, which is gray.
    names : sequence of str, default=None
        Feature names for the axes. If None, a dataframe's column names are used.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> from gpucluster import plot
    >>> ax = plot.clusters([[0, 0], [0, 1], [5, 5], [5, 6]], [0, 0, 1, 1], names=["x", "y"])
    >>> ax.get_title()
    '4 samples in 2 clusters'
    """
    ax = _get_axes(ax)
    samples = read_samples(X)
    labels = _as_numpy(labels)
    n_samples = samples.shape[0]
    if labels.shape != (n_samples,):
        raise ValueError(f"labels must have shape ({n_samples},) to match X; got {labels.shape}.")
    classes, codes = np.unique(labels, return_inverse=True)
    # Only signed integer labels can mark noise. Other labels are colored by rank.
    cluster_ids = classes if classes.dtype.kind == "i" else np.arange(len(classes))
    colors = _get_colors(cluster_ids)
    points, axis_labels = _project_to_2d(
        samples, getattr(X, "columns", None) if names is None else names
    )

    # Draw in random order, so that no cluster hides another, but with noise underneath.
    order = np.random.default_rng(0).permutation(n_samples)
    if classes.dtype.kind == "i":
        order = order[np.argsort(labels[order] >= 0, kind="stable")]
    points = points[order]
    codes = codes[order]
    if n_samples <= _MAX_MARKERS:
        ax.scatter(*points.T, s=np.clip(8000 / n_samples, 3, 40), c=colors[codes], linewidths=0)
    else:
        _rasterize_points(ax, points, codes, colors)

    if len(classes) <= _MAX_LEGEND_ENTRIES:
        for code, cluster_size in enumerate(np.bincount(codes)):
            name = "noise" if cluster_ids[code] < 0 else _escape_mathtext(classes[code])
            ax.scatter([], [], color=colors[code], label=f" {name} ({cluster_size:,})")
        ax.legend(
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            title="cluster (samples)",
            handletextpad=0,
        )
    ax.set(
        xlabel=axis_labels[0],
        ylabel=axis_labels[1],
        title=f"{n_samples:,} samples in {np.count_nonzero(cluster_ids >= 0):,} clusters",
    )
    return ax


def _project_to_2d(X: Array, names: Any) -> tuple[Array, list[str]]:
    """Return (n_samples, 2) coordinates on the host, and the axis labels."""
    n_samples, n_features = X.shape
    names = ["feature 0", "feature 1"] if names is None else list(map(_escape_mathtext, names))
    if n_features == 1:
        return np.column_stack([HOST.put(X), np.arange(n_samples)]), [names[0], "sample index"]
    if n_features == 2:
        return HOST.put(X, np.float64), names
    subsample = HOST.put(_subsample_rows(X, 5000), np.float64)
    mean = subsample.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh((subsample - mean).T @ (subsample - mean))
    ratios = eigenvalues[::-1] / (eigenvalues.sum() or 1)
    blocks = (X[start : min(start + 2**14, n_samples), :] for start in range(0, n_samples, 2**14))
    points = np.vstack([(HOST.put(block) - mean) @ eigenvectors[:, :-3:-1] for block in blocks])
    return points, [f"principal component {i + 1} ({ratios[i]:.0%} of variance)" for i in (0, 1)]


def _rasterize_points(ax: Any, points: Array, codes: Array, colors: Array) -> None:
    # Take the limits from quantiles, so that outliers cannot compress the rest into one pixel.
    lower, upper = np.quantile(points[:: max(len(points) // 100_000, 1)], [0.001, 0.999], axis=0)
    span = np.where(upper > lower, upper - lower, 1)
    lower = np.maximum(points.min(axis=0), lower - span / 2) - span / 50
    upper = np.minimum(points.max(axis=0), upper + span / 2) + span / 50
    is_visible = ((points >= lower) & (points < upper)).all(axis=1)

    resolution = int(np.clip(len(points) ** 0.5, 300, 700))
    coordinates = ((points[is_visible] - lower) / (upper - lower) * resolution).astype(int)
    pixel_indices = coordinates.clip(max=resolution - 1) @ [1, resolution]
    counts = np.bincount(pixel_indices, minlength=resolution**2)
    pixel_codes = np.zeros(resolution**2, int)
    pixel_codes[pixel_indices] = codes[is_visible]
    alpha = 0.45 + 0.55 * np.log(np.maximum(counts, 1)) / np.log(counts.max() + 1)
    rgba = np.column_stack([colors[pixel_codes], np.where(counts > 0, alpha, 0)])
    ax.imshow(
        rgba.reshape(resolution, resolution, 4),
        origin="lower",
        extent=(lower[0], upper[0], lower[1], upper[1]),
        aspect="auto",
        interpolation="nearest",
    )
    if n_hidden := len(points) - len(pixel_indices):
        ax.annotate(
            f"{n_hidden:,} outliers not shown", (0.01, 0.01), xycoords="axes fraction", fontsize=8
        )


def dendrogram(tree: Any, *, labels: Any = None, max_leaves: int = 30, ax: Any = None) -> Any:
    """Plot a hierarchical clustering as a dendrogram.

    Nested merges of equal height are drawn as one merge.

    Parameters
    ----------
    tree : estimator or array-like of shape (n_samples - 1, 4)
        A fitted hierarchical estimator, whose clusters are colored, or a linkage matrix.
    labels : iterable of length n_samples, default=None
        The name of each sample. If None, leaves show sample indices.
    max_leaves : int, default=30
        A larger tree is truncated to this many leaves. A leaf that stands for several samples
        shows their number in parentheses.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> from gpucluster import AgglomerativeClustering, plot
    >>> model = AgglomerativeClustering(2).fit([[0], [10], [1], [12]])
    >>> ax = plot.dendrogram(model, labels="abcd")
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['a', 'c', 'b', 'd']
    """
    ax = _get_axes(ax)
    Z = _as_numpy(getattr(tree, "linkage_", tree))
    if Z.ndim != 2 or Z.shape[1] != 4:
        raise ValueError(
            "tree must be a fitted estimator or a linkage matrix of shape (n_samples - 1, 4); "
            f"got shape {Z.shape}."
        )
    n_samples = len(Z) + 1
    labels = range(n_samples) if labels is None else list(labels)
    if len(labels) != n_samples:
        raise ValueError(f"labels must have length n_samples={n_samples}; got {len(labels)}.")
    # Node i >= n_samples is the merge Z[i - n_samples]. Nodes below this one are drawn as leaves.
    first_internal = n_samples + max(n_samples - Integer(2).check("max_leaves", max_leaves), 0)
    cluster_labels = _as_numpy(tree.labels_) if hasattr(tree, "n_clusters_") else None

    def get_height(node: int) -> float:
        return float(Z[node - n_samples, 2]) if node >= first_internal else 0.0

    def get_color(node: int) -> Any:
        # The last n_clusters_ - 1 merges join different clusters.
        if cluster_labels is None or node >= 2 * n_samples - tree.n_clusters_:
            return "0.25"
        while node >= n_samples:
            node = int(Z[node - n_samples, 0])
        return _get_colors(cluster_labels[node : node + 1])[0]

    def get_tick_label(node: int) -> str:
        name = labels[node] if node < n_samples else f"({int(Z[node - n_samples, 3]):,})"
        return _escape_mathtext(name)

    # Both are from left to right. A child at its parent's height is replaced by its children.
    leaves: dict[int, list[int]] = {}
    children: dict[int, list[int]] = {}
    for node in range(first_internal, 2 * n_samples - 1):
        left, right = Z[node - n_samples, :2].astype(int).tolist()
        leaves[node] = leaves.pop(left, [left]) + leaves.pop(right, [right])
        children[node] = []
        for child in (left, right):
            is_level = child >= first_internal and get_height(child) == get_height(node)
            children[node] += children.pop(child) if is_level else [child]
    leaf_order = leaves.get(2 * n_samples - 2, [0])
    x = {leaf: float(index) for index, leaf in enumerate(leaf_order)}
    for node, nodes in children.items():
        x[node] = (x[nodes[0]] + x[nodes[-1]]) / 2
        ax.plot([x[nodes[0]], x[nodes[-1]]], [get_height(node)] * 2, color=get_color(node))
        for child in nodes:
            ax.plot([x[child]] * 2, [get_height(child), get_height(node)], color=get_color(child))
    tick_labels = list(map(get_tick_label, leaf_order))

    is_dense = len(tick_labels) * (max(map(len, tick_labels)) + 1) > 70
    ax.set_xticks(
        range(len(tick_labels)),
        tick_labels,
        rotation=90 * is_dense,
        fontsize=8 if is_dense else None,
    )
    ax.set(
        xlabel="samples" if first_internal == n_samples else "clusters (samples in each)",
        ylabel="height",
        ylim=(0, None),
    )
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def reachability(model: Any, *, ax: Any = None) -> Any:
    """Plot the reachability distances of an OPTICS ordering, whose valleys are clusters.

    Parameters
    ----------
    model : OPTICS
        A fitted estimator. Above 1,500 samples, each bar shows the maximum of several samples.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> from gpucluster import OPTICS, plot
    >>> model = OPTICS(min_samples=2).fit([[0], [1], [2], [10], [11], [12]])
    >>> ax = plot.reachability(model)
    >>> [float(bar.get_height()) for bar in ax.patches[1:]]
    [1.0, 1.0, 8.0, 1.0, 1.0]
    """
    ax = _get_axes(ax, figsize=(10, 4))
    ordering = _as_numpy(model.ordering_)
    distances = _as_numpy(model.reachability_)[ordering]
    finite = distances[np.isfinite(distances)]
    y_max = min(finite.max(), 8 * np.quantile(finite, 0.9) or np.inf) * 1.05 if finite.any() else 1
    # One bar for each segment of the ordering: its maximum, in the color of its middle sample.
    starts = np.unique(np.linspace(0, len(ordering), 1500, endpoint=False).astype(int))
    lengths = np.diff(starts, append=len(ordering))
    heights = np.minimum(np.maximum.reduceat(distances, starts), y_max)
    colors = _get_colors(_as_numpy(model.labels_)[ordering[starts + lengths // 2]])
    ax.bar(starts, heights, lengths, align="edge", color=colors, linewidth=0)
    ax.set(
        xlim=(0, len(ordering)),
        ylim=(0, y_max),
        xlabel="samples, in OPTICS order",
        ylabel="reachability",
    )
    return ax


def k_distance(X: Any, min_samples: int = 5, *, ax: Any = None, **search: Any) -> Any:
    """Plot the `eps` at which each percentage of the samples are DBSCAN core samples.

    The elbow of the curve is marked. It is a good first value for `eps`.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples. At most 20,000 of them, drawn at random, are queried against all of X.
    min_samples : int, default=5
        DBSCAN's `min_samples`, which counts the sample itself.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.
    **search : dict
        Parameters of `NearestNeighbors`, such as `metric` and `device`.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> from gpucluster import plot
    >>> ax = plot.k_distance([[0], [1], [2], [3], [20]], min_samples=2)
    >>> ax.get_legend().texts[0].get_text()
    'elbow at eps = 1'
    """
    ax = _get_axes(ax)
    X = read_samples(X)
    model = gpucluster.NearestNeighbors(Integer(1).check("min_samples", min_samples), **search)
    distances, _ = model.fit(X).kneighbors(_subsample_rows(X, 20_000))
    distances = np.sort(_as_numpy(distances)[:, -1])
    fractions = np.arange(1, len(distances) + 1) / len(distances)
    y_max = np.quantile(distances, 0.995) or 1.0
    elbow = distances[np.argmax(fractions - distances / y_max)]
    ax.plot(100 * fractions, distances)
    ax.axhline(elbow, color="tab:red", linestyle=":", label=f"elbow at eps = {elbow:.3g}")
    ax.set(
        xlabel="core samples (%)",
        ylabel=f"eps, with min_samples = {min_samples}",
        ylim=(0, 1.1 * y_max),
    )
    ax.legend(frameon=False)
    return ax


def k_scores(choice: Any, *, ax: Any = None) -> Any:
    """Plot the four scores of a `choose_k` result against k, and mark `best_k`.

    Parameters
    ----------
    choice : object
        The result of `choose_k`.
    ax : array of matplotlib.axes.Axes of shape (2, 2), default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : array of matplotlib.axes.Axes of shape (2, 2)

    Examples
    --------
    >>> from gpucluster import choose_k, plot
    >>> choice = choose_k([[0], [1], [10], [11], [20], [21]], [2, 3, 4], random_state=0)
    >>> axes = plot.k_scores(choice)
    >>> axes[0, 0].get_title()
    'silhouette (higher is better)'
    """
    ax = _get_axes(ax, nrows=2, ncols=2, sharex=True)
    sample_size = choice.silhouette_sample_size
    note = f" of {sample_size:,} samples" if sample_size else ""
    curves = {
        f"silhouette{note} (higher is better)": choice.silhouette,
        "inertia (look for an elbow)": choice.inertia,
        "Calinski-Harabasz (higher is better)": choice.calinski_harabasz,
        "Davies-Bouldin (lower is better)": choice.davies_bouldin,
    }
    order = np.argsort(choice.ks)
    for panel, (title, scores) in zip(np.ravel(ax), curves.items(), strict=True):
        panel.plot(np.array(choice.ks)[order], np.array(scores)[order], marker="o")
        panel.axvline(choice.best_k, color="tab:red", linestyle=":")
        panel.set_title(title, fontsize=10)
        panel.set_xlabel("k")
        panel.xaxis.get_major_locator().set_params(integer=True)
    return ax


def segments(image: Any, labels: Any, *, ax: Any = None) -> Any:
    """Show a 2-D image with its segment boundaries in yellow.

    Parameters
    ----------
    image : array-like of shape (height, width) or (height, width, n_channels)
        The image. Unless its dtype is uint8, it is rescaled to [0, 255].
    labels : array-like of shape (height, width)
        The segment of each pixel, as `slic` returns it.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np
    >>> from gpucluster import plot, slic
    >>> image = np.random.default_rng(0).random((20, 30, 3))
    >>> ax = plot.segments(image, slic(image, n_segments=6))
    >>> ax.images[0].get_array().shape
    (20, 30, 3)
    """
    ax = _get_axes(ax)
    image = _as_numpy(image)
    labels = _as_numpy(labels)
    if labels.ndim != 2 or image.shape[:2] != labels.shape:
        raise ValueError(
            f"labels must be 2-D with shape image.shape[:2]={image.shape[:2]}; got {labels.shape}."
        )
    if image.dtype != np.uint8:
        min_value = np.nanmin(image).astype(float)
        value_range = np.nanmax(image).astype(float) - min_value
        image = np.nan_to_num((image - min_value) * (255 / (value_range or 1))).astype(np.uint8)
    image = np.atleast_3d(image)
    rgb = image[..., :3].copy() if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    # Lines get one pixel thicker for each 1,000 pixels of the longer side.
    for shift in range(1, max(labels.shape) // 1000 + 2):
        rgb[shift:][labels[shift:] != labels[:-shift]] = _BOUNDARY_COLOR
        rgb[:, shift:][labels[:, shift:] != labels[:, :-shift]] = _BOUNDARY_COLOR
    ax.imshow(rgb)
    ax.set_axis_off()
    return ax
