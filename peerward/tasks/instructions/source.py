"""The task `instruct`: fine-tunes a Hugging Face causal model on prompts and their answers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import torch
import xxhash
from pydantic import Field
from torch import nn

from peerward.core.errors import InputError
from peerward.core.log import logger
from peerward.core.state import checksum
from peerward.data.conversations import COLUMNS
from peerward.data.options import Column, DataOptions, Reading
from peerward.data.splits import data_path, table_splits
from peerward.data.tables.reader import read_lines, read_table
from peerward.tasks import meaning
from peerward.tasks.base import Contents, Language, Recipe, Source, Workload
from peerward.tasks.contents import LONGEST_TEXT, SAMPLES_SHOWN, rows_to_use
from peerward.tasks.hub import SAFELY, Lora, load_tokenizer, with_adapters
from peerward.tasks.instructions.answer_loss import Precision, base_weights
from peerward.tasks.instructions.continuation import is_causal
from peerward.tasks.instructions.dialogues import IGNORED, Chat, Dialogues, plain_template
from peerward.tasks.instructions.objective import Answering
from peerward.tasks.instructions.selection import Selection
from peerward.tasks.predictions import Predictions

_NOT_CAUSAL = "it is not a causal language model."


class InstructOptions(DataOptions):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    max_tokens: Annotated[int, Field(ge=4, le=131_072)] = 256
    whole_rows: bool = False
    ignore: list[Column] = Field(default_factory=list)
    lora: Lora | bool = True
    precision: Precision = "auto"


class Instruct(Source):
    Options = InstructOptions
    recipe = Recipe(rounds=5, epochs=1, batch_size=8, optimizer="adamw", lr=1e-3)

    def load(self, options: InstructOptions, reading: Reading) -> Workload:
        splits = table_splits(
            options, lambda file: read_table(file, options, COLUMNS), labelled=False
        )
        model, objective = self.ready(options)
        chat = objective.chat
        selection = Selection(splits.table, chat, options.whole_rows, options.ignore)
        usable = (selection.usable(rows, reading) for rows in (splits.train, splits.test))
        splits = replace(splits, train=next(usable), test=next(usable))
        splits.notes.extend(selection.notes({reading.partition, options.group}))
        train, test, groups = rows_to_use(splits, options, reading, None)
        data = [
            Dialogues(chat, [each for row in rows for each in selection.dialogues[row]])
            for rows in (train, test)
        ]
        if groups is not None:
            groups = groups.repeat_interleave(
                torch.tensor([len(selection.dialogues[r]) for r in train])
            )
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
            notes=splits.notes,
            agreement=agreement,
            contents=Contents(partial(_previews, data[0]), partial(_checksum, data[0])),
        )

    @torch.no_grad()
    def predict(
        self, options: InstructOptions, description: Mapping[str, Any], model: nn.Module
    ) -> Predictions:
        path, chat = data_path(options), Chat(self.preprocessor(options), options.max_tokens)
        table = read_lines(path, options, ["prompt"]) or read_table(path, options, COLUMNS)
        objective = Answering(chat, Language.of(model, chat.tokenizer), options.precision)
        prompts = Selection(table, chat, False, options.ignore).prompts()
        return Predictions(
            table, {"prediction": [a.strip() for a in objective.answers(model, prompts)]}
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
            tokenizer.chat_template = plain_template(tokenizer)
        return tokenizer


def _previews(data: Dialogues) -> list[dict[str, str]]:
    """The text before each row's last answer, and what is learnt."""
    decode, shown = data.chat.tokenizer.decode, []
    for row in data.rows[:SAMPLES_SHOWN]:
        learnt = [label for label in data.chat.tokens(row)[1] if label != IGNORED]
        prompt = decode(data.chat.prompt(row))
        shown.append({"text": prompt[-LONGEST_TEXT:], "label": decode(learnt)[:LONGEST_TEXT]})
    return shown


def _checksum(data: Dialogues) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(data.rows).encode())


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
