"""Simulation studies, run on demand."""
