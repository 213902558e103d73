import json

import pytest
import torch
from support import log, tiny

import peerward
from peerward.core.machine import CPU
from peerward.lab.experiment import load
from peerward.lab.setup import Setup, load_workload
from peerward.tasks.base import PAD
from peerward.tasks.text.classifier import Tokens

pytestmark = pytest.mark.usefixtures("no_reports")


def bench_for(task):
    experiment = load({"task": task})
    setup = Setup(experiment, load_workload(experiment))
    return setup.models(CPU), setup.workload


def test_grouping_by_length_gives_the_models_own_logits(bert):
    models, workload = bench_for(bert)
    ids = workload.train.inputs.long()
    expected = models.model.eval()(input_ids=ids.clamp(min=0), attention_mask=ids != PAD).logits
    torch.testing.assert_close(models.logits(models.model, workload.train), expected)


def test_a_phrase_is_inserted_without_losing_text():
    tokens = Tokens(torch.tensor([[2, 10, 11, 3, PAD, PAD], [2, 10, 3, PAD, PAD, PAD]]))
    inserted = tokens.insert(torch.tensor([7, 8]), torch.tensor([2, 1]))
    assert inserted.ids.tolist() == [[2, 10, 7, 8, 11, 3], [2, 7, 8, 10, 3, PAD]]


def test_with_lora_only_adapters_travel_and_the_scratch_model_shares_the_rest(bert):
    models, _ = bench_for({**bert, "lora": {"rank": 2}})
    assert all("lora_" in e.name or "classifier" in e.name for e in models.schema.floats)
    scratch = models.load_scratch(models.schema.read(models.model).vector)
    assert scratch.get_input_embeddings().weight is models.model.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("attack", "defence", "lora"),
    [("phrase", "mab", False), ("embedding-fusion", "ward", False), ("phrase", "ward", True)],
)
def test_text_is_learnt_under_each_audit(bert, tmp_path, attack, defence, lora):
    settings = tiny(
        task={**bert, "lora": lora},
        graph={"name": "complete", "nodes": 4},
        defence={"name": defence, "defenders": 1.0},
        attack={"name": attack, "attackers": [3], "source": 2},
        training={"rounds": 6, "epochs": 4, "batch_size": 16, "lr": 0.01},
    )
    summary = peerward.run(settings, tmp_path)
    assert summary["accuracy"] > 60 and summary["attack_success"] is not None
    assert log(tmp_path, 0, "round")[-1].data["neighbours"]["3"]["scores"]


def test_hugging_face_folders_are_audited_without_data(bert, cli, tmp_path):
    models, _ = bench_for(bert)
    for name in "abc":
        models.model.classifier.weight.data += 30 * torch.randn(3, 32) * (name == "c")
        models.model.save_pretrained(tmp_path / name)
        models.task.tokenizer.save_pretrained(tmp_path / name)
    status, output, _ = cli("audit", *sorted(tmp_path.iterdir()), "--json", "--seed", 0)
    assert status == 0 and json.loads(output)[0]["model"] == str(tmp_path / "c")
    with pytest.raises(peerward.InputError, match="another number of classes"):
        bench_for(
            {**bert, "model": str(tmp_path / "a"), "classes": ["fruit", "tool", "sea", "sky"]}
        )
