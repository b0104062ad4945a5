"""Patches for the tokenizer, the files and the batches of `fastai.text`."""

import shutil
from functools import wraps
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fastai_ext.compat.arrays import lacks_old_names, use_old_numpy
from fastai_ext.compat.patch import LibraryView, Patch, raises, replace_everywhere

__all__ = ["PATCHES"]


def _drop_disable(transform: Any) -> None:
    spacy = transform.spacy
    # A blank pipeline has no components to disable.
    transform.spacy = LibraryView(spacy, blank=lambda lang, disable=(): spacy.blank(lang))


def _permutation(items: Any) -> Any:
    """Shuffle as numpy does, but also a list of batches whose last is short."""
    if isinstance(items, list):
        return [items[index] for index in np.random.permutation(len(items))]
    return np.random.permutation(items)


def _patch_arrays(data: Any) -> None:
    use_old_numpy(data, random=LibraryView(np.random, permutation=_permutation))
    original = data._join_texts

    @wraps(original)
    def join_texts(texts: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        # pandas 3 keeps a gap through astype(str), and one gap would wipe out a row's other fields.
        fields = np.frompyfunc(str, 1, 1)(np.asarray(texts, dtype=object))
        return np.asarray(original(fields, *args, **kwargs), dtype=object)

    data._join_texts = join_texts


def _train_without_quotes(data: Any) -> None:
    original = data.train_sentencepiece

    @wraps(original)
    def train_sentencepiece(*args: Any, **kwargs: Any) -> Path:
        call = signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        target = Path(call.arguments["path"], call.arguments["tmp_dir"])
        # Without quotes the paths can't hold spaces, and the program's folder may.
        with TemporaryDirectory() as folder:
            trained = original(**{**call.arguments, "path": folder, "tmp_dir": "model"})
            shutil.copytree(trained, target, dirs_exist_ok=True)
        return target

    data.quotemark = ""
    replace_everywhere(data, "train_sentencepiece", train_sentencepiece)


PATCHES = [
    Patch(
        "spacy_tokenizer",
        "The default tokenizer passes an option that spaCy 3 has removed.",
        module="fastai.text.transform",
        needed=lambda transform: raises(TypeError, lambda: transform.SpacyTokenizer("xx")),
        apply=_drop_disable,
    ),
    Patch(
        "text_arrays",
        "Text files and batches fail on ragged arrays, and on names that numpy has removed.",
        module="fastai.text.data",
        needed=lacks_old_names,
        apply=_patch_arrays,
    ),
    Patch(
        "sentencepiece_paths",
        "SPProcessor quotes its paths, and SentencePiece takes the quotes as part of the name.",
        module="fastai.text.data",
        needed=lambda data: bool(data.quotemark),  # trying it would write files
        apply=_train_without_quotes,
    ),
]
