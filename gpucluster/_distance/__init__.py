"""Each metric once: a transform of the samples, a reduced distance and a monotone conversion.

Kernels compute only the reduced distance (rdist) of transformed samples. As the conversion is
monotone, the nearest sample by rdist is the nearest by distance.

To add a metric, add a module here that lists it in `METRICS`, as `canberra.py` does.
"""
