"""Forecasts and rollouts of a trained model, and their scores."""
