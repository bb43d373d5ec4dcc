"""Scores, comparisons of backends, and checks of their calibration."""
