"""Choosing varied images to label."""
