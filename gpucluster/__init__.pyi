from . import cluster as cluster
from . import metrics as metrics
from . import mixture as mixture
from . import neighbors as neighbors
from . import plot
from . import segmentation as segmentation
from ._arrays.settings import config
from .cluster import (
    DBSCAN,
    HDBSCAN,
    ISODATA,
    OPTICS,
    AgglomerativeClustering,
    DivisiveClustering,
    KMeans,
    LeaderClustering,
    MaxMinClustering,
    MiniBatchKMeans,
    choose_k,
    linkage,
)
from .metrics import (
    calinski_harabasz_score,
    davies_bouldin_score,
    pairwise_distances,
    silhouette_samples,
    silhouette_score,
)
from .mixture import GaussianMixture
from .neighbors import (
    KNeighborsClassifier,
    MeanDistanceClassifier,
    NearestCentroid,
    NearestNeighbors,
    PrototypeClassifier,
)
from .segmentation import slic
from .storage import load, save

__version__: str

__all__ = [
    "DBSCAN",
    "HDBSCAN",
    "ISODATA",
    "OPTICS",
    "AgglomerativeClustering",
    "DivisiveClustering",
    "GaussianMixture",
    "KMeans",
    "KNeighborsClassifier",
    "LeaderClustering",
    "MaxMinClustering",
    "MeanDistanceClassifier",
    "MiniBatchKMeans",
    "NearestCentroid",
    "NearestNeighbors",
    "PrototypeClassifier",
    "calinski_harabasz_score",
    "choose_k",
    "config",
    "davies_bouldin_score",
    "linkage",
    "load",
    "pairwise_distances",
    "plot",
    "save",
    "silhouette_samples",
    "silhouette_score",
    "slic",
]
