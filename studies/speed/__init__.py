"""The benchmark: what users call, and the library against the obvious alternatives."""
