"""Many fits at once: the cache, the workers and studies."""
