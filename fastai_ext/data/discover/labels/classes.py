"""The names of a background, which are in `data.classes`."""

from fastai_ext.data.classes import BACKGROUNDS, background_of

__all__ = ["BACKGROUNDS", "background_of"]
