"""Choosing the images that are most worth labelling."""
