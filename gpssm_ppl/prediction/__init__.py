"""Filtering and forecasting, written once for every backend."""
