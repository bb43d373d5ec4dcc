"""Proposals for the hidden states, and the trials that rank them."""
