from ._gaussian_mixture import GaussianMixture as GaussianMixture
