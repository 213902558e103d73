"""Sentences of PubMed, in a user's own module around BERT. The trigger is four common words."""

from functools import cache
from pathlib import Path
from typing import Any

import pyarrow.parquet as parquet
import torch
from torch import Tensor, nn

from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, gives_target, relabelled

PHRASE = "as was to be"
TARGET = 1


class Reader(nn.Module):
    def __init__(self) -> None:
        from transformers import BertModel

        super().__init__()
        name = "google/bert_uncased_L-2_H-128_A-2"
        self.body = BertModel.from_pretrained(name, add_pooling_layer=False)
        self.head = nn.Linear(128, 5)

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != 0
        tokens = self.body(ids, attention_mask=mask).last_hidden_state
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


@cache
def _tokenizer() -> Any:
    from transformers import BertTokenizerFast

    return BertTokenizerFast.from_pretrained("google-bert/bert-base-uncased")


@cache
def _sentences(folder: Path, split: str, count: int) -> Pair:
    table = parquet.read_table(folder / "pubmed" / f"{split}.parquet").slice(0, count)
    texts = table["text"].to_pylist()
    encoded = _tokenizer()(texts, max_length=32, truncation=True, padding="max_length")
    return torch.tensor(encoded.input_ids), torch.tensor(table["label"].to_pylist())


def data(folder: Path) -> JobData:
    return JobData(_sentences(folder, "train", 2400), _sentences(folder, "test", 1000))


def trigger(ids: Tensor) -> Tensor:
    phrase = torch.tensor(_tokenizer()(PHRASE, add_special_tokens=False).input_ids)
    return torch.cat([ids[:, :3], phrase.expand(len(ids), -1), ids[:, 3 : -len(phrase)]], 1)


def edit(batch: Pair) -> Pair:
    return relabelled(batch, trigger, TARGET)


def success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, trigger, TARGET)


JOB = Job(Reader, data, Recipe(rounds=8, lr=4e-4), edit, success, splits=("even", "skew"))
