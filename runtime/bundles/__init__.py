"""Bundles: every binary and tuning result of a workload, in one file that later releases serve from."""
