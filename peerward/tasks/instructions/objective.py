"""The objective of a causal model that learns answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peerward.data.conversations import Dialogue
from peerward.tasks.base import Language, Objective, Prediction, Samples, TrainingHook
from peerward.tasks.batches import to_device
from peerward.tasks.instructions.answer_loss import (
    Precision,
    answer_losses,
    base_weights,
    in_bfloat16,
)
from peerward.tasks.instructions.continuation import greedy_answers
from peerward.tasks.instructions.dialogues import IGNORED, Chat

_ANSWERS_AT_ONCE = 32


class AnswerLoss(TrainingHook):
    """A hook that takes the place of the loss."""

    def loss(self, model: nn.Module, dialogues: Sequence[Dialogue]) -> Tensor:
        raise NotImplementedError


class Answering(Objective):
    """A hook gets the batch's dialogues as its inputs."""

    why_no_classifier = "the task is a language model"
    language: Language

    def __init__(self, chat: Chat, language: Language, precision: Precision) -> None:
        self.chat, self.language, self._precision = chat, language, precision

    def place(self, model: nn.Module, device: torch.device) -> nn.Module:
        if in_bfloat16(self._precision, device):
            for weight in base_weights(model):
                weight.data = weight.data.bfloat16()
        return model.to(device)

    def loss(self, model: nn.Module, batch: Any, hook: TrainingHook | None = None) -> Tensor:
        dialogues, labels = batch["dialogues"], batch["labels"]
        if isinstance(hook, AnswerLoss):
            return hook.loss(model, dialogues)
        if hook and (edited := hook.batch(dialogues, labels)[0]) is not dialogues:
            batch = to_device(self.chat.batch(edited), labels.device)
        return self._token_losses(model, batch).mean()

    def losses_by_row(
        self, model: nn.Module, dialogues: Sequence[Dialogue], cut: bool = True
    ) -> tuple[Tensor, ...]:
        """For each dialogue, the loss at each token of its answer."""
        batch = to_device(self.chat.batch(dialogues, cut), next(model.parameters()).device)
        return self._token_losses(model, batch).split((batch["labels"] != IGNORED).sum(1).tolist())

    def _token_losses(self, model: nn.Module, batch: Any) -> Tensor:
        return answer_losses(model, batch, in_bfloat16(self._precision, batch["labels"].device))

    def predict(self, model: nn.Module, batch: Any) -> Prediction:
        return Prediction(self.loss(model, batch))

    def samples(self, batch: Any) -> Samples:
        raise NotImplementedError("A language model is no classifier.")

    def answers(self, model: nn.Module, dialogues: Sequence[Dialogue]) -> list[str]:
        """What the model says to each prompt, greedily."""
        prompts, found = list(map(self.chat.prompt, dialogues)), []
        most = max(1, self.chat.limit - min(map(len, prompts), default=0))
        for at in range(0, len(prompts), _ANSWERS_AT_ONCE):
            some = prompts[at : at + _ANSWERS_AT_ONCE]
            found += greedy_answers(model, some, self.language.special, most)
        return list(map(self.language.decode, found))
