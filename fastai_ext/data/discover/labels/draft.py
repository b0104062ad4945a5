"""The options that `with_options` takes."""

from fastai_ext.data.manifest import DataOptions as LabelOptions

__all__ = ["LabelOptions"]
