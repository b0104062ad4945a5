"""From decoded pairs to batches: augmentation, sampling, the cache and the workers."""
