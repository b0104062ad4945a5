"""The entry point of the `fastai-ext` command. The commands are in `commands/`."""

from fastai_ext.commands.main import main

__all__ = ["main"]
