"""The `fastai-ext` commands. Each has its flags in `arguments.py`, and a module with `run`."""
