"""Figures of fields and trajectories."""
