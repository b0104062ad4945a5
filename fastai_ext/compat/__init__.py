"""Mends that make fastai 1.0.61 work on today's libraries: the only code that alters another one.

`_fastai_ext_hook` calls `registry` as each of fastai's modules is imported. Modules here therefore
import fastai only inside functions.
"""
