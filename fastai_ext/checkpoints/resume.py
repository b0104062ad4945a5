"""Decide whether a fit may continue from a checkpoint."""

import warnings
from pathlib import Path

from fastai_ext.base.distributed import group_size, leads_group
from fastai_ext.checkpoints.policy import refused
from fastai_ext.checkpoints.setup import Setup
from fastai_ext.checkpoints.state import RunState
from fastai_ext.errors import CheckpointError

__all__ = ["check_can_continue"]


def _lacks_only(before: list[int], now: list[int], norms: list[int]) -> bool:
    return len(before) == len(now) == len(norms) and all(
        old in (new, new - size) for old, new, size in zip(before, now, norms, strict=True)
    )


def check_can_continue(
    path: Path, run: RunState, now: Setup, *, lengthened: bool, trainable_norms: list[int]
) -> None:
    """Refuse to continue under other columns, layer groups or schedule, and name each change.

    Args:
        path: The checkpoint that `run` is from.
        run: The saved state.
        now: The settings of the fit that would continue it.
        lengthened: Whether the user has asked for another number of epochs.
        trainable_norms: For each layer group, the trainable weights in timm's batch norms.
    """
    changes = run.setup.changes_to(now)
    # The first release's `freeze` froze those norms too. The checkpoint freezes them again.
    if run.saved_format == 1 and _lacks_only(run.setup.trainable, now.trainable, trainable_norms):
        del changes["trainable"]
    other_processes = len(run.ranks) != group_size()
    if other_processes and leads_group():
        warnings.warn(
            f"The run had {len(run.ranks)} process(es), and goes on with {group_size()}. It "
            "is no longer bit-identical to an unbroken one.",
            stacklevel=2,
        )
    before = run.setup
    other_data = before.batches != now.batches and before.batch_size in (None, now.batch_size)
    if faults := refused(
        changes.values(),
        lengthened=lengthened,
        other_processes=other_processes,
        other_data=other_data,
    ):
        named = [f"{fault.name} was {fault.before}, and is now {fault.now}" for fault in faults]
        length = f" To change only the length, swap resume for start_epoch={run.next_epoch}."
        raise CheckpointError(
            f"{path} can't be continued: {'; '.join(named)}. Restore that, or start a run under "
            f"another name with load={path.stem!r}."
            + (length if changes.get("epochs") in faults else "")
        )
    if other_data and not other_processes and leads_group():
        warnings.warn(
            f"An epoch had {before.batches} batch(es), and now has {now.batches}. The run goes on "
            "from the same point of its schedule.",
            stacklevel=2,
        )
