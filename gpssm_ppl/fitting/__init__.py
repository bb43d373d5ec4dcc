"""Binding a model to data, running a backend, and the fit that users hold."""
