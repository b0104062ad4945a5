"""An old path, which stored pickles name. The code is in `data.loading`."""

from fastai_ext.data.loading.cache import CachedPairs

__all__ = ["CachedPairs"]
