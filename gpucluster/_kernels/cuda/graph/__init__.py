"""The steps between the searches of DBSCAN and of Borůvka's algorithm, for any index."""

from gpucluster._kernels.cuda.graph.components import (
    label_linked_rows,
    link_nearby_rows,
    merge_labels,
    relabel_by_first_index,
)
from gpucluster._kernels.cuda.graph.edges import (
    contract_min_edges,
    find_known_minima,
    get_search_limits,
    list_pending_rows,
    store_edges,
)
from gpucluster._kernels.cuda.graph.subsets import list_positions, select_queries

__all__ = [
    "contract_min_edges",
    "find_known_minima",
    "get_search_limits",
    "label_linked_rows",
    "link_nearby_rows",
    "list_pending_rows",
    "list_positions",
    "merge_labels",
    "relabel_by_first_index",
    "select_queries",
    "store_edges",
]
