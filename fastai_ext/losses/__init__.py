"""Segmentation losses, and the weights of their classes."""
