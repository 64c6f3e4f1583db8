"""The EM pass of a Gaussian mixture, and its queries, in the expanded form.

Log-densities are `coefficients @ monomials`, and moments are `responsibilities @ monomials.T`.
A monomial is the product of two entries of (1, x - origin), and exists only in registers.
"""

from gpucluster._kernels.cuda.mixture.steps import compute_batch_moments, evaluate_mixture

__all__ = ["compute_batch_moments", "evaluate_mixture"]
