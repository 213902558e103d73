"""The task `instruct`: fine-tunes a Hugging Face causal model on prompts and their answers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.core.log import logger
from peerward.core.state import checksum
from peerward.tasks import meaning
from peerward.tasks.answer_loss import Precision, answer_losses, base_weights, in_bfloat16
from peerward.tasks.base import (
    DataOptions,
    Language,
    Objective,
    Prediction,
    Recipe,
    Samples,
    Source,
    TrainingHook,
    Workload,
)
from peerward.tasks.batches import to_device
from peerward.tasks.continuation import greedy_answers, is_causal
from peerward.tasks.dialogues import COLUMNS, IGNORED, PLAIN_TEMPLATE, Chat, Dialogue, Dialogues
from peerward.tasks.pretrained import SAFELY
from peerward.tasks.splits import groups_of, sample, table_splits
from peerward.tasks.tables import Row
from peerward.tasks.text_sets import Lora, load_tokenizer, with_adapters

_ANSWERS_AT_ONCE = 32
_NOT_CAUSAL = "it is not a causal language model."


class InstructOptions(DataOptions):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    max_tokens: Annotated[int, Field(ge=4, le=131_072)] = 256
    whole_rows: bool = False
    lora: Lora | bool = True
    precision: Precision = "auto"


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
        most = self.chat.limit - min(map(len, prompts), default=0)
        for at in range(0, len(prompts), _ANSWERS_AT_ONCE):
            some = prompts[at : at + _ANSWERS_AT_ONCE]
            found += greedy_answers(model, some, self.language.special, most)
        return list(map(self.language.decode, found))


class Instruct(Source):
    Options = InstructOptions
    recipe = Recipe(rounds=5, epochs=1, batch_size=8, optimizer="adamw", lr=1e-3)

    def load(
        self,
        options: InstructOptions,
        group_column: str | None,
        renumber: bool = True,
        private: bool = False,
    ) -> Workload:
        read = table_splits(options, [*COLUMNS], group_column, labelled=False)
        train, test = read.train, read.test
        if group_column and all(row.cells[-1] is None for row in train):
            raise InputError(f"The data has no column '{group_column}' to partition by.")
        model, objective = self.ready(options)
        chat = objective.chat
        usable = [_usable(rows, chat, options, read.notes) for rows in (train, test)]
        splits = sample(usable[0], usable[1], options)
        data = [Dialogues(chat, [dialogue for dialogue, _ in split]) for split in splits]
        groups = groups_of([row for _, row in splits[0]]) if group_column else None
        description = {"preprocessing": {"max_tokens": options.max_tokens}}
        build = partial(_causal_model, options)
        # Sites may hold the base in different precisions, so they compare it in the lower one.
        agreement = {"model.frozen": checksum(each.bfloat16() for each in base_weights(model))}
        agreement |= meaning.of_tokenizer(chat.tokenizer)
        return Workload(
            build,
            objective,
            data[0],
            data[1],
            groups,
            description,
            notes=read.notes,
            agreement=agreement,
        )

    def ready(self, options: InstructOptions) -> tuple[nn.Module, Answering]:
        """The model and its objective, which need no data."""
        chat, model = Chat(self.preprocessor(options), options.max_tokens), _causal_model(options)
        return model, Answering(chat, Language.of(model, chat.tokenizer), options.precision)

    def rebuild(self, options: Any, description: Mapping[str, Any]) -> Callable[[], nn.Module]:
        return partial(_causal_model, options)

    def preprocessor(self, options: InstructOptions) -> Any:
        tokenizer = load_tokenizer(options.model)
        if not tokenizer.chat_template:
            logger().info(
                f"{options.model} has no chat template, so turns begin 'User:' and 'Assistant:'"
            )
            tokenizer.chat_template = PLAIN_TEMPLATE
        return tokenizer


def _usable(
    rows: list[Row], chat: Chat, options: InstructOptions, notes: list[str]
) -> list[tuple[Dialogue, Row]]:
    """Notes how many rows are left out, and why."""
    kept, skipped = [], dict[str, list[Row]]()
    for row in rows:
        dialogue = Dialogue.of(row)
        if not dialogue.answer:
            skipped.setdefault("have no prompt or no answer", []).append(row)
        elif options.whole_rows and not chat.fits_whole(dialogue):
            skipped.setdefault("are longer than task.max_tokens", []).append(row)
        elif not options.whole_rows and len(chat.prompt(dialogue)) >= chat.limit:
            skipped.setdefault("would lose their whole answer to task.max_tokens", []).append(row)
        else:
            kept.append((dialogue, row))
    for reason, left in skipped.items():
        count = f"{len(left):,} of {len(rows):,} rows"
        notes.append(f"{count} {reason}, and are left out: {left[0].where}, …")
    if rows and not kept:
        raise InputError(
            f"{rows[0].file} has no usable row. It needs the column 'messages', or 'instruction' "
            "with 'output' or 'response', and task.max_tokens must be longer than a prompt."
        )
    return kept


def _causal_model(options: InstructOptions) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, **SAFELY)
        # transformers also puts a causal head on an encoder, which then sees the answer.
        if not is_causal(model):
            raise ValueError(_NOT_CAUSAL)
        return with_adapters(model, options.lora, "CAUSAL_LM")
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        cause = _NOT_CAUSAL if cause.startswith("Unrecognized configuration") else cause
        raise InputError(
            f"Cannot use task.model '{options.model}': {cause} Give "
            "the name or the folder of a causal model with a tokenizer and safetensors weights."
        ) from None
