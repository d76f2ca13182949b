"""Timings beside the peers, run on demand: ``python -m tests.benchmarks --help``."""
