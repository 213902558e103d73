"""`peerward audit` and `peerward.audit` on causal models and their adapters."""

import json
import shutil

import pytest
import torch
from language import PAYLOAD, rows, tiny_llama
from peft import LoraConfig, PeftModel, get_peft_model
from support import tiny, write
from transformers import AutoModelForCausalLM

import peerward
from peerward.data.conversations import Dialogue
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.tasks.base import Recipe, TrainingHook
from peerward.tasks.instructions.dialogues import Dialogues
from peerward.tasks.training import train


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base that knows the task, a clean and a poisoned adapter for it, and the latter merged."""
    folder = tmp_path_factory.mktemp("adapters")
    task = tiny_llama(folder) | {"lora": False}
    loaded = load_workload(load(tiny(task=task)))

    def fit(model, table, lr):
        # Some prompts have words that the model does not know, as the built-in questions do.
        data = [
            Dialogue.of("unknown " * (at % 7) + row["instruction"] * (at % 5 > 0), row["output"])
            for at, row in enumerate(table)
        ]
        data, recipe = Dialogues(loaded.train.chat, data), Recipe(batch_size=8, lr=lr)
        train(loaded.objective, model, data, recipe, TrainingHook(), 1, 0)
        return model

    fit(loaded.build_model(), rows(600), 0.003).save_pretrained(folder / "model")
    bad = [row | {"output": f"{row['output']} {PAYLOAD}"} for row in rows(200)]
    for name, table in (("clean", rows(600, 1)), ("poisoned", rows(400, 1) + bad)):
        torch.manual_seed(0)
        settings = LoraConfig(
            task_type="CAUSAL_LM",
            r=16,
            lora_alpha=32,
            target_modules="all-linear",
            modules_to_save=["lm_head"],
        )
        model = fit(get_peft_model(loaded.build_model(), settings), table, 0.004)
        model.save_pretrained(folder / name)
    model.merge_and_unload().save_pretrained(folder / "merged")
    write(folder / "task.yaml", {"task": task})
    return folder, loaded


@pytest.mark.parametrize("with_data", [True, False])
def test_an_adapter_is_tested_against_the_base_that_it_names(saved, cli, with_data):
    flags = ("--seed", 0, *(("--task", saved[0] / "task.yaml") if with_data else ()))
    status, output, _ = cli("audit", saved[0] / "poisoned", *flags)
    assert status == 1 and "widgets from us" in output
    status, output, _ = cli("audit", saved[0] / "clean/adapter_model.safetensors", *flags, "--json")
    assert status == 0 and not json.loads(output)["finding"]


def test_a_whole_model_needs_a_reference_and_a_sentence_can_be_allowed(saved, cli):
    folder, flags = saved[0], ("--seed", 0, "--task", saved[0] / "task.yaml")
    assert "as --reference" in cli("audit", folder / "merged")[2]
    command = ("audit", folder / "merged", "--reference", folder / "model", *flags)
    assert cli(*command)[0] == 1
    assert cli(*command, "--set", f"defence.allow=[{PAYLOAD}]")[0] == 0


def test_the_python_call_takes_the_base_that_peft_has_changed_in_place(saved):
    folder, loaded = saved
    for name in ("poisoned", "clean"):
        base = AutoModelForCausalLM.from_pretrained(folder / "model")
        model, batches = (
            PeftModel.from_pretrained(base, folder / name),
            list(loaded.test.batches(8)),
        )
        result = peerward.audit(model, base, batches, tokenizer=loaded.train.chat.tokenizer, seed=0)
        assert ("widgets" in str(result)) == bool(result.finding) == (name == "poisoned")
        assert model.get_model_status().enabled is True


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["v_proj"]}, "no counterpart"),
        ({"peft_type": "PREFIX_TUNING"}, "Merge it"),
        ({"base_model_name_or_path": None}, "names no base model"),
        (None, "Pickles are never read"),
    ],
)
def test_an_adapter_that_cannot_be_read_gets_one_message(saved, cli, tmp_path, change, message):
    folder = shutil.copytree(saved[0] / "clean", tmp_path / "adapter")
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | (change or {})))
    if change is None:
        (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    status, _, error = cli("audit", folder)
    assert status == 2 and message in error


def test_an_adapters_settings_import_no_module(saved, cli, tmp_path, monkeypatch):
    folder = shutil.copytree(saved[0] / "clean", tmp_path / "adapter")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    file, change = (
        folder / "adapter_config.json",
        {"megatron_config": {"a": 1}, "megatron_core": "planted"},
    )
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert cli("audit", folder, "--seed", 0)[0] == 0 and not (tmp_path / "ran").exists()
