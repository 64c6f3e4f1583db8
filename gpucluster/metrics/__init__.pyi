from . import pairwise as pairwise
from ._dispersion import calinski_harabasz_score as calinski_harabasz_score
from ._dispersion import davies_bouldin_score as davies_bouldin_score
from ._silhouette import silhouette_samples as silhouette_samples
from ._silhouette import silhouette_score as silhouette_score
from .pairwise import METRIC_NAMES as METRIC_NAMES
from .pairwise import pairwise_distances as pairwise_distances
