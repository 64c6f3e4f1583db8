"""Cluster Python's docstrings with cosine k-means, on a sparse TF-IDF matrix."""

import inspect
import math
import os
import socket

from sklearn.feature_extraction.text import TfidfVectorizer

import gpucluster

members = [member for scope in (math, os, socket.socket, str) for member in vars(scope).values()]
docstrings = [text for member in members if callable(member) and (text := inspect.getdoc(member))]
vectorizer = TfidfVectorizer(stop_words="english", min_df=3)
X = vectorizer.fit_transform(docstrings)

model = gpucluster.KMeans(6, metric="cosine", n_init=5, random_state=0).fit(X)
print(f"{len(model.cluster_centers_)} topics in {len(docstrings)} docstrings")
for center in model.cluster_centers_:
    print(*vectorizer.get_feature_names_out()[center.argsort()[:-6:-1]])
