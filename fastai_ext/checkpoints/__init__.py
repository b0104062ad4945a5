"""A run's saved state: its type, its file format, its files, and when it may be continued."""

from fastai_ext.checkpoints.interval import checkpoint_interval

__all__ = ["checkpoint_interval"]
