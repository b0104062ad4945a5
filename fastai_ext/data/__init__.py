"""Segmentation data in plain torch: reading and checking files, and augmenting pairs."""
