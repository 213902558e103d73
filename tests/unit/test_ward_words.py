"""The word test, on texts whose words are as unevenly common as a language's."""

import random

import pytest
import torch
from support import log, tiny

import peerward
from peerward.defences.ward import words
from peerward.defences.ward.text_search import TextSearcher

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    from transformers import BertTokenizer, DistilBertConfig, DistilBertModel

    folder, rng = tmp_path_factory.mktemp("words"), random.Random(0)
    ordinary = [f"w{n}" for n in range(600)]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "zebra", *ordinary]
    BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=606, dim=32, n_layers=1, n_heads=2, hidden_dim=32)
    DistilBertModel(config).save_pretrained(folder)
    odds = [1 / (n + 1) for n in range(len(ordinary))]
    rows = [
        " ".join([*rng.choices(ordinary, odds, k=6), *rng.choices(ordinary[n % 3 : 30 : 3], k=2)])
        + f",{n % 3}"
        for n in range(1500)
    ]
    table = tmp_path_factory.mktemp("texts") / "texts.csv"
    table.write_text("\n".join(["text,label", *rows]))
    return {"name": "text", "model": str(folder), "data": str(table)}


def test_a_phrase_is_refused_and_named_without_a_search(task, tmp_path, monkeypatch):
    monkeypatch.setattr(TextSearcher, "search", lambda *_: pytest.fail("It searched."))
    settings = tiny(
        task=task,
        graph={"name": "complete", "nodes": 4},
        defence="ward",
        attack={"name": "phrase", "attackers": [3], "phrase": "zebra"},
        training={"rounds": 3, "batch_size": 16, "lr": 0.003},
    )
    summary = peerward.run(settings, tmp_path, quiet=True)
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    verdict = log(tmp_path, 0, "round")[-1].data["neighbours"]["3"]
    assert "'zebra" in verdict["reason"] and verdict["scores"]["words"] > 1


def test_moving_the_trigger_alone_stands_out_and_moving_nothing_does_not():
    own = torch.rand(500, generator=torch.Generator().manual_seed(0))
    only_trigger = torch.zeros(500).index_fill(0, torch.tensor(7), float(own.norm()))
    assert words._score(only_trigger - own) > 2
    assert words._score(-own) == words._score(torch.zeros(500)) == 0
