"""Experiments too long for the tests. Run one as `python -m studies.NAME`."""
