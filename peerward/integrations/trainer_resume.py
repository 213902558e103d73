"""Brings a Hugging Face `Trainer` to the step of its peer's last round.

The Trainer has chosen its epoch, the batches to skip and its random state before a callback is
called, from its own checkpoint or from none. So it is made to take that round's last step again,
which is then undone. What follows a step, such as an evaluation, a checkpoint or the end of
training, then follows as it did in the unbroken run.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peerward.core.randomness import global_generators
from peerward.integrations.snapshot import Snapshot

# These are the Trainer's records from before the step.
_RECORDS = ("best_metric", "best_global_step", "best_model_checkpoint", "log_history", "total_flos")


def steps_an_epoch(args: Any, loader: Any) -> int | None:
    try:
        return math.ceil(len(loader) / args.gradient_accumulation_steps)
    except TypeError:  # A stream has no length.
        return None


class Replay:
    """Make it once the model and the `parts` that train it hold what they did after `step`."""

    def __init__(self, step: int, model: Any, parts: Sequence[Any], args: Any, state: Any) -> None:
        self._step, self._resumed_at = step, state.global_step
        self._snapshot = Snapshot(model, parts, global_generators(args.device))
        self._is_first_epoch, self._ends_epoch = True, False
        _restore_records(args, state, step)

    def begin_epoch(self, args: Any, state: Any, loader: Any) -> int | None:
        """Returns the number of the epoch whose order the loader must take, if it matters."""
        length, resumed_at = steps_an_epoch(args, loader), self._resumed_at
        skips_itself = (
            self._is_first_epoch and length and resumed_at % length and not args.ignore_data_skip
        )
        self._is_first_epoch = False
        # After an epoch's last step no more of its data is needed, and a stream begins again.
        self._ends_epoch = not length or not self._step % length
        if not length or self._ends_epoch:
            state.global_step = self._step - 1
        elif not skips_itself:
            loader.skip_batches = (self._step % length - 1) * args.gradient_accumulation_steps
            state.global_step = self._step - 1
            return self._step // length
        else:
            # The Trainer reads from a loader of its own. That serves only if it is of the same
            # epoch.
            self._ends_epoch = resumed_at // length < self._step // length
        return None

    def end_step(self, state: Any, control: Any) -> bool:
        """Returns whether the Trainer is now where it was after the last round."""
        control.should_epoch_stop = self._ends_epoch
        if state.global_step < self._step:
            control.should_log = control.should_evaluate = control.should_save = False
            return False
        self._snapshot.restore()
        return True


def _restore_records(args: Any, state: Any, step: int) -> None:
    """From the Trainer's last checkpoint before the step. Or it would delete its best one."""
    found = {}
    for file in Path(args.output_dir).glob("checkpoint-*/trainer_state.json"):
        if (number := file.parent.name.rpartition("-")[2]).isdigit():
            found[int(number)] = file
    if earlier := [number for number in found if state.global_step < number < step]:
        records = json.loads(found[max(earlier)].read_bytes())
        vars(state).update({key: records[key] for key in _RECORDS if key in records})
