"""Segment synthetic customers: scale the features, choose k, then save and reload the model."""

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpucluster

# The features are age, visits per year and annual spend.
means = np.array([[24, 40, 900], [45, 12, 5200], [68, 30, 1500], [38, 4, 300]])
generator = np.random.default_rng(0)
X = means[generator.integers(4, size=5000)] + generator.normal(size=(5000, 3)) * [3, 2, 200]

choice = gpucluster.choose_k(StandardScaler().fit_transform(X), range(2, 8), random_state=0)
model = make_pipeline(StandardScaler(), gpucluster.KMeans(choice.best_k, random_state=0))
gpucluster.save(model.fit(X), "customers.npz")

print(f"{choice.best_k} segments")
print(model[0].inverse_transform(model[-1].cluster_centers_).round())
print("Segment of a new customer:", gpucluster.load("customers.npz").predict([[22, 38, 850]])[0])
gpucluster.plot.k_scores(choice)[0, 0].figure.savefig("customers.png")
