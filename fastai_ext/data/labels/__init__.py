"""What the values in masks mean: class tables, the rules that decide, and the resulting reader."""

from fastai_ext.data.labels.reader import LabelReader  # stored pickles name it here

__all__ = ["LabelReader"]
