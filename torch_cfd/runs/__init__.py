"""Simulations that are described by settings and recorded in a file."""
