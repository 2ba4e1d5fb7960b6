"""Datasets as windows of history and future."""
