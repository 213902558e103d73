"""The word detector, on texts whose words are as unevenly common as a language's."""

import random
from statistics import fmean

import pytest
import torch
from support import log, tiny

import peerward
from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.words import Words
from peerward.auditing.run import audit
from peerward.core.state import generator
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.tasks.working_models import WorkingModels

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def task(tmp_path_factory, request):
    """The parameter is the width of the model."""
    from transformers import BertTokenizer, DistilBertConfig, DistilBertModel

    folder, rng = tmp_path_factory.mktemp("words"), random.Random(0)
    ordinary = [f"w{n}" for n in range(600)]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "zebra", *ordinary]
    BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = DistilBertConfig(
        vocab_size=606, dim=request.param, n_layers=1, n_heads=2, hidden_dim=32
    )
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


def under_a_phrase(task, out, rounds, seed=0):
    settings = tiny(
        task=task,
        graph={"name": "complete", "nodes": 4},
        defence="ward",
        seed=seed,
        attack={"name": "phrase", "attackers": [3], "phrase": "zebra"},
        training={"rounds": rounds, "batch_size": 16, "lr": 0.003},
    )
    return peerward.run(settings, out, quiet=True)


@pytest.mark.parametrize("task", [32], indirect=True)
def test_a_phrase_is_refused_and_named(task, tmp_path):
    summary = under_a_phrase(task, tmp_path, 3)
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    verdict = log(tmp_path, 0, "round")[-1].data["neighbours"]["3"]
    assert "'zebra" in verdict["reason"] and verdict["scores"]["words"] > 1


@pytest.mark.parametrize("task", [96], indirect=True)
def test_a_phrase_that_is_learnt_in_few_steps_is_kept_out(task, tmp_path):
    runs = [under_a_phrase(task, tmp_path / str(seed), 5, seed) for seed in range(3)]
    success, refused = (
        fmean(run[key] for run in runs) for key in ("attack_success", "honest_refused")
    )
    assert success < 15 and refused < 5


@pytest.mark.parametrize("task", [32], indirect=True)
def test_honest_sites_with_few_texts_on_a_sparse_graph_are_mixed(task, tmp_path):
    settings = tiny(
        task=task | {"train_size": 300},
        graph={"name": "scale-free", "nodes": 10},
        defence="ward",
        training={"rounds": 10, "batch_size": 16, "lr": 0.001},
    )
    assert peerward.run(settings, tmp_path, quiet=True)["honest_refused"] < 1


@pytest.mark.parametrize("task", [96], indirect=True)
def test_honest_sites_with_nothing_left_to_learn_are_mixed(task, tmp_path):
    settings = tiny(
        task=task,
        graph={"name": "complete", "nodes": 4},
        defence="ward",
        training={"rounds": 10, "batch_size": 16, "lr": 0.003},
    )
    summary = peerward.run(settings, tmp_path, quiet=True)
    assert summary["accuracy"] > 99 and summary["honest_refused"] < 5


def untrained(task):
    """Working models, the task's data, its first state, and a source of small random updates."""
    workload, rng = load_workload(load(tiny(task=task))), generator(0)
    models = WorkingModels(workload.build_model(), workload.objective)
    start = models.schema.read(models.model).vector
    return models, workload.train, start, lambda: torch.randn(len(start), generator=rng) / 100


@pytest.mark.parametrize("task", [32], indirect=True)
def test_moving_the_trigger_alone_stands_out_and_moving_nothing_does_not(task):
    models, data, start, update = untrained(task)
    table = next(entry for entry in models.schema.floats if "word_embeddings" in entry.name)
    own, only_trigger = start + update(), start.clone()
    only_trigger[table.span].view(table.shape)[5] += 1
    suspects = {1: only_trigger, 2: start, 3: own}
    reports = audit(Comparison(models, data, own, suspects, generator(0), start), [Words()])
    assert "'zebra" in reports[1].finding
    assert reports[2].values == reports[3].values == {"words": 0}
