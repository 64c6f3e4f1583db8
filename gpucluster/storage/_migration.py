"""Format 1, which held each estimator's `vars`, as the JSON of format 2."""

from typing import Any

from gpucluster.storage._classes import find_class, get_saved_fields

_RENAMED_KEYS = {
    "_metric": "metric",
    "_rows": "samples",
    "_codes": "class_indices",
    "_sizes": "class_sizes",
    "_limit": "max_rdist",
    "_counts": "center_weights",
    "_unchecked": "n_samples_since_reassignment",
    "_generator": "generator",
    "_fitted_checksums": "checksums",
}
# Format 1 read these parameters at query time. They are now fitted state, under the same key.
_QUERY_PARAMETERS = ("n_neighbors", "radius", "weights", "covariance_type", "random_state")
# No query indexes with these. In format 1, they could be left over from an earlier fit.
_UNCHECKED = ("labels_", "centroids_", "medoids_", "cluster_hierarchy_", "feature_names_in_")


def migrate_format_1(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "pipeline":
        return {kind: {name: migrate_format_1(step) for name, step in content.items()}}
    return {kind: _migrate_estimator(*content)} if kind == "estimator" else value


def _migrate_estimator(class_name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if (cls := find_class(class_name)) is None:
        raise ValueError(f"{class_name!r} is not a class that can be loaded.")
    parameters = {name: attributes.pop(name) for name in cls().get_params() if name in attributes}
    output = attributes.pop("_sklearn_output_config", {"dict": {}})["dict"]
    state = {}
    if hasattr(cls, "_fields"):
        fields = get_saved_fields(cls)
        # A fit on a condensed matrix, and k-means, stored no metric.
        metric = {"metric": {"name": parameters.get("metric", "euclidean"), "p": 2}}
        attributes["_metric"] = _migrate_metric(attributes.get("_metric", metric)["metric"])
        candidates = {_RENAMED_KEYS.get(name, name): value for name, value in attributes.items()}
        candidates |= {name: parameters[name] for name in _QUERY_PARAMETERS if name in parameters}
        candidates["is_partial_tree"] = parameters.get("method") == "bisecting"
        is_indexed = {"DBSCAN": "labels_", "NearestCentroid": "centroids_"}.get(class_name)
        state = {
            key: candidates[key]
            for key in fields
            if key in candidates and (key not in _UNCHECKED or key == is_indexed)
        }
    public = {
        name: value
        for name, value in attributes.items()
        if not name.startswith("_") and name not in state
    }
    return {
        "class": class_name,
        "parameters": parameters,
        "state": state,
        "requests": {},
        "output": output,
        "unchecked_attributes": public,
    }


def _migrate_metric(state: dict[str, Any]) -> dict[str, Any]:
    """A negative `p` marked a scaled norm, and early files have no `scale`."""
    return {"dict": {"scale": 1.0} | state | {"p": abs(state["p"]), "is_scaled": state["p"] < 0}}
