"""Give torch's DataLoader its own constructor back."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import wraps
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader

from fastai_ext.compat.patch import Patch, raises

__all__ = ["PATCHES"]


def _rejects_new_options(basic_data: Any) -> bool:
    return raises(TypeError, lambda: DataLoader([0], persistent_workers=False))  # type: ignore[arg-type]


def _restore_signature(basic_data: Any) -> None:
    torch_init = basic_data.old_dl_init
    signature = inspect.signature(torch_init)

    @wraps(torch_init)
    def init_and_record_options(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        # fastai rebuilds loaders from this record.
        self.init_kwargs = dict(list(bound.arguments.items())[2:])
        torch_init(self, *args, **kwargs)

    DataLoader.__init__ = init_and_record_options  # type: ignore[method-assign]


def _tta_keeps_workers(tta: Any) -> bool:
    loader = SimpleNamespace(persistent_workers=True)
    seen = []

    def dl(ds_type: Any) -> SimpleNamespace:
        seen.append(loader.persistent_workers)
        return SimpleNamespace(dl=loader)

    with suppress(AttributeError):  # TTA stops at this loader's missing data set
        next(tta.Learner.tta_only(SimpleNamespace(dl=dl)))
    return seen[-1]


def _restart_workers_for_tta(tta: Any) -> None:
    original = tta.Learner.tta_only

    @wraps(original)
    def tta_only(
        learn: Any, ds_type: Any = tta.DatasetType.Valid, *args: Any, **kw: Any
    ) -> Iterator:
        # Through `vars`, because DataLoader refuses a change to this attribute.
        options = vars(learn.dl(ds_type).dl)
        persistent, options["persistent_workers"] = options["persistent_workers"], False
        try:
            yield from original(learn, ds_type, *args, **kw)
        finally:
            options["persistent_workers"] = persistent

    tta.Learner.tta_only = tta_only


PATCHES = [
    Patch(
        "loader_options",
        "Importing fastai makes every DataLoader refuse newer options, and pin memory.",
        module="fastai.basic_data",
        needed=_rejects_new_options,
        apply=_restore_signature,
    ),
    Patch(
        "tta_workers",
        "With persistent workers, TTA silently keeps the validation transforms.",
        module="fastai.vision.tta",
        needed=_tta_keeps_workers,
        apply=_restart_workers_for_tta,
    ),
]
