"""An old path, which stored pickles name. The code is in `data.loading`."""

from fastai_ext.data.loading.workers import LastingLoader

__all__ = ["LastingLoader"]
