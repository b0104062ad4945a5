"""The earlier place of `encode_polygons`."""

from fastai_ext.inference.drafts import encode_labelme as encode_polygons

__all__ = ["encode_polygons"]
