"""The NumPyro model and the Gaussian-process algebra under it."""
