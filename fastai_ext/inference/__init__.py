"""Prediction in plain torch."""
