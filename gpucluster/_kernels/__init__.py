"""The primitives, implemented by three backends.

`interface` types them, and `portable` defines their results. `cpu` and `cuda` compute the same
results faster. Callers get a backend from `selection` and never import one.
"""
