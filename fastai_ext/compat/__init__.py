"""Patches that make fastai 1.0.61 work on today's libraries.

This is the only code that alters another library. `_fastai_ext_hook` calls it as each of fastai's
modules is imported, so modules here import fastai only inside functions.

A function or class that a patch installs can end up in a user's pickle, so it keeps its name and
its module. What goes through `wrap` is pickled under fastai's name.
"""
