"""An old path, which stored pickles name. The code is in `data.loading`."""

from fastai_ext.data.loading.augment import Augmentation

__all__ = ["Augmentation"]
