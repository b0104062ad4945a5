"""An old path, which stored pickles name. The code is in `data.loading`."""

from fastai_ext.data.loading.sampling import BalancingSampler, EpochSampler

__all__ = ["BalancingSampler", "EpochSampler"]
