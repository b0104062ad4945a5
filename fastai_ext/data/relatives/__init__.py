"""Find the images that show the same thing, so that a split keeps them on one side."""

from fastai_ext.data.relatives.groups import find_groups
from fastai_ext.data.relatives.signatures import VERSION, signature

__all__ = ["VERSION", "find_groups", "signature"]
