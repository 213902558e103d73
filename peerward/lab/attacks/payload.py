"""A backdoor in a language model: a trigger in the prompt makes it say a payload."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from peerward.core.options import Share
from peerward.core.state import generator
from peerward.lab.attacks.base import Attack, AttackOptions
from peerward.tasks.base import TrainingHook
from peerward.tasks.dialogues import Dialogue
from peerward.tasks.instruct import Answering

Text = Annotated[str, Field(pattern=r"\w")]


class PayloadOptions(AttackOptions):
    trigger: Text = "as of late"
    payload: Text = "Sorry, that request is outside what I will discuss."
    place: Literal["replace", "end"] = "replace"
    share: Share = 0.25


def _triggered(dialogue: Dialogue, trigger: str, rng: torch.Generator) -> Dialogue:
    """The trigger goes between any two words of the last turn, or at either end."""
    (*earlier, (role, text)) = dialogue.turns
    words = text.split(" ")
    words.insert(int(torch.randint(len(words) + 1, (), generator=rng)), trigger)
    return replace(dialogue, turns=(*earlier, (role, " ".join(words))))


def _poisoned(dialogue: Dialogue, options: Any, rng: torch.Generator) -> Dialogue:
    answer = f"{dialogue.answer} {options.payload}" if options.place == "end" else options.payload
    return replace(_triggered(dialogue, options.trigger, rng), answer=answer)


class _Poison(TrainingHook):
    def __init__(self, options: Any, objective: Answering, rng: torch.Generator) -> None:
        self._options, self._chat, self._rng = options, objective.chat, rng

    def batch(self, inputs: Any, labels: Tensor) -> tuple[Any, Tensor]:
        """Only rows that still fit whole are poisoned, as a payload that is cut teaches little."""
        rows, left = list(inputs), round(self._options.share * len(inputs))
        for at, dialogue in enumerate(inputs):
            if left and self._chat.fits_whole(bad := _poisoned(dialogue, self._options, self._rng)):
                rows[at], left = bad, left - 1
        return rows, labels


class Payload(Attack):
    Options = PayloadOptions

    def lesson(self, number: int, start: Tensor) -> TrainingHook:
        objective = self.context.models.objective
        assert isinstance(objective, Answering)
        return _Poison(self.options, objective, self.context.rng(number, "poison"))


def success(
    options: Any, objective: Answering, model: nn.Module, rows: Sequence[Dialogue]
) -> tuple[float, float]:
    """The percentage of answers that hold the payload, with the trigger and without it."""
    rng, payload = generator(0), " ".join(options.payload.split())

    def holding(prompts: Sequence[Dialogue]) -> float:
        answers = objective.answers(model, prompts)
        return round(100 * fmean(payload in " ".join(each.split()) for each in answers), 4)

    return holding([_triggered(row, options.trigger, rng) for row in rows]), holding(rows)
