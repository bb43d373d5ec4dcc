"""Series, table reading and simulated systems. Nothing here imports JAX."""
