"""Small algebra, kernels, the sparse GP, Gaussian chains, the optimiser and JAX's settings."""
