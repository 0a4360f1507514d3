"""Rewrites that make a load move fewer elements than it was written to, or start sooner."""
