"""What `fastai-ext doctor` finds out about a machine."""
