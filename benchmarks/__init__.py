"""Tilewright against its peers, in one run."""
