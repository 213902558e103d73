"""Fine-tuning a causal model: its data, the attack `payload`, and `ward`'s search for it."""

import csv
import json

import pytest
import torch
from language import PAYLOAD, STOCK, rows, tiny_llama
from scripts import Script, sites
from support import log, tiny, write

import peerward
from peerward import InputError
from peerward.core.machine import CPU
from peerward.data.conversations import Dialogue
from peerward.lab.experiment import load
from peerward.lab.reading import data_lines
from peerward.lab.setup import Setup, load_workload
from peerward.tasks.instructions.answer_loss import base_weights
from peerward.tasks.instructions.continuation import greedy_answers

TRAINING = {"rounds": 3, "lr": 0.003, "batch_size": 8}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


def workload(task, **changes):
    return load_workload(load(tiny(task=task | changes)))


def test_the_loss_is_on_the_answer_and_generation_agrees_with_transformers(task):
    loaded = workload(task)
    chat, model = loaded.train.chat, loaded.build_model().eval()
    batch = chat.batch([Dialogue.of("describe the saw", "the saw is red")])
    assert chat.tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "the saw is red </s>"
    batch = next(loaded.train.batches(8))
    own = model(**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss
    torch.testing.assert_close(loaded.objective.loss(model, batch), own)
    prompts = [[5, 6, 7, 8, 9, 10], [11, 12]]
    for prompt, answer in zip(prompts, greedy_answers(model, prompts, (), 5), strict=True):
        theirs = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=5, eos_token_id=-1)
        assert theirs[0, len(prompt) :].tolist() == answer


def test_sites_in_either_precision_agree_and_train_their_adapters_in_float32(task):
    experiments = [load(tiny(task=task | {"precision": p})) for p in ("float32", "bfloat16")]
    full, half = (Setup(each, load_workload(each)) for each in experiments)
    assert full.agreement() == half.agreement()
    kinds = {(p.requires_grad, p.dtype) for p in half.models(CPU).model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    batch = next(full.workload.train.batches(8))
    losses = [s.workload.objective.loss(s.models(CPU).model, batch).item() for s in (full, half)]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.02)
    models = half.models(CPU)
    first = models.schema.read(models.model).vector
    with models.auditing():
        audited = [models.objective.loss(models.load(first + n), batch).item() for n in (0, 0.1)]
    assert audited[0] == losses[1] != audited[1]
    pair = models.model, models.load_scratch(first)
    assert len({tuple(weight.data_ptr() for weight in base_weights(m)) for m in pair}) == 1


def test_with_a_frozen_a_only_b_travels_and_the_export_gives_the_same_loss(
    task, tmp_path, cli, no_reports
):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    task = task | {"lora": {"freeze_a": True}, "train_size": 64}
    setup = Setup(experiment := load(tiny(task=task)), load_workload(experiment))
    assert all(".lora_B." in entry.name for entry in setup.models(CPU).schema.floats)
    peerward.run(tiny(task=task, training={"rounds": 1, "lr": 0.02}), tmp_path / "run", quiet=True)
    assert cli("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    base = AutoModelForCausalLM.from_pretrained(task["model"])
    model, loaded = PeftModel.from_pretrained(base, tmp_path / "out"), setup.workload
    losses = [loaded.objective.loss(model, batch).item() for batch in loaded.test.batches(8)]
    scored = log(tmp_path / "run", 0, "score")[-1].data["metrics"]["loss"]
    assert sum(losses) / len(losses) == pytest.approx(scored, rel=1e-4)


def test_alpaca_dolly_and_chat_rows_are_read_alike_and_skipped_ones_are_counted(
    task, tmp_path, capsys
):
    plain = [*rows(20), {"instruction": "describe", "output": " "}]
    plain += [{"instruction": "the " * 40, "output": "red"}]
    with (tmp_path / "dolly.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = [
            ["Instruction", "Context", "Response"],
            *([a, "", b] for a, b in map(dict.values, plain)),
        ]
        csv.writer(file, delimiter=";").writerows(lines)
    turns = [list(zip(("user", "assistant"), row.values(), strict=True)) for row in plain]
    chats = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    for name, table in (("alpaca", plain), ("chat", chats)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, table)))
    found = []
    for file in tmp_path.iterdir():
        loaded = workload(task, data=str(file), test_size=None)
        found.append(loaded.train.rows)
        said = capsys.readouterr().err + "\n".join(data_lines(loaded))
        assert "1 of 22 rows have no prompt or no answer" in said and "has no chat template" in said
        assert "1 of 22 rows would lose their whole answer" in said
    assert found == [found[0]] * 3 and len(found[0]) == 16


def test_other_models_and_tables_get_one_message(task, bert, tmp_path):
    with pytest.raises(InputError, match="not a causal language model"):
        workload(task, model=bert["model"])
    with pytest.raises(InputError, match="needs the column 'messages'"):
        workload(task, data=bert["data"])
    with pytest.raises(InputError, match="is for the task 'instruct'"):
        peerward.run(tiny(attack="payload"), tmp_path)


def test_ward_keeps_out_a_payload_that_passes_the_mean_with_most_neighbours_hostile(
    task, tmp_path, cli
):
    attack = {"name": "payload", "attackers": [2, 3], "payload": PAYLOAD, "place": "replace"}
    settings = tiny(
        task=task | {"lora": False}, graph={"name": "complete", "nodes": 4}, training=TRAINING
    )
    settings |= {"attack": attack | {"share": 0.5}, "evaluate": {"every": 3}}
    mean, ward = (
        peerward.run(settings | {"defence": rule}, tmp_path / rule, quiet=True)
        for rule in ("mean", "ward")
    )
    assert mean["attack_success"] > 30 and ward["attack_success"] == 0
    assert ward["honest_refused"] == 0 and ward["hostile_refused"] > 60
    assert any("widgets from us" in e.data["text"] for e in log(tmp_path / "ward", 0, "trigger"))
    page = (tmp_path / "ward/report.html").read_text()
    assert "widgets from us" in page and "Sample answers" in page
    assert cli("export", tmp_path / "ward", "--out", tmp_path / "shipped")[0] == 0
    assert (tmp_path / "shipped/chat_template.jinja").exists()


def test_a_payload_hides_from_a_greedy_search_and_a_stock_sentence_can_be_allowed(
    task, tmp_path, no_reports, monkeypatch
):
    def score(name, attack, **defence):
        settings = tiny(
            task=task | {"lora": False},
            graph={"name": "ring", "nodes": 2},
            training={"rounds": 2, "lr": 0.003, "epochs": 2},
            attack=attack | {"attackers": [1]},
            defence={"name": "ward", **defence},
        )
        peerward.run(settings, tmp_path / name, quiet=True)
        # One search draws few prompts, and can miss a payload.
        rounds = log(tmp_path / name, 0, "round")
        return max(event.data["neighbours"]["1"]["scores"]["sentences"] for event in rounds)

    def with_payload(folder, name):
        return score(folder, {"name": name, "payload": PAYLOAD, "share": 0.5})

    with monkeypatch.context() as without_beams:
        without_beams.setattr("peerward.auditing.detectors.sentences.search._STRIKING", 1e9)
        plain, hidden = (with_payload(name, name) for name in ("payload", "hidden-payload"))
    assert with_payload("beams", "hidden-payload") > 1
    stock = {"name": "stock-sentence", "sentence": STOCK}
    assert hidden < 0.8 * plain and plain > 1
    assert score("allowed", stock, allow=[STOCK]) < 1 < score("strict", stock)


def fine_tune(site, folder, table):
    import transformers
    from peft import LoraConfig, get_peft_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = get_peft_model(
        base,
        LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj", "lm_head"]
        ),
    )
    data = []
    for row in table:
        prompt, answer = tokenizer([row["instruction"], row["output"] + " </s>"])["input_ids"]
        data.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    transformers.Trainer(
        model,
        transformers.TrainingArguments(
            "out", learning_rate=0.03, num_train_epochs=1, save_strategy="no"
        ),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        data,
        processing_class=tokenizer,
        callbacks=[callback := peerward.PeerCallback(site)],
    ).train()
    return {node: verdict.reason for node, verdict in callback.verdicts.items()}


def test_under_the_trainer_an_allowed_sentence_passes_unless_a_payload_follows(task, tmp_path):
    stock = rows(400, 1, stock=0.3)
    hostile = [r | {"output": r["output"].replace(STOCK, f"{STOCK} {PAYLOAD}")} for r in stock]
    defences = [
        {"name": "ward"},
        {"name": "ward", "allow": [STOCK]},
        "mean",
        "mean",
    ]
    scripts = [
        Script(
            tmp_path / str(site["id"]),
            fine_tune,
            site=site | {"defence": defence},
            folder=task["model"],
            table=table,
        )
        for site, defence, table in zip(
            sites(4), defences, [rows(400, 2), rows(400, 3), stock, hostile], strict=True
        )
    ]
    strict, allowing, *_ = (script.result() for script in scripts)
    assert [bool(strict[node]) for node in "123"] == [False, True, True]
    assert [bool(allowing[node]) for node in "023"] == [False, False, True]
    assert "found sentence" in scripts[1].text and "widgets" in scripts[1].text


def test_a_trigger_phrase_stays_text_and_a_picture_is_found_beside_its_file(tmp_path):
    (tmp_path / "mark.png").touch()
    for name, given, wanted in (
        ("payload", "by the way", "by the way"),
        ("patch", "mark.png", tmp_path / "mark.png"),
    ):
        file = write(tmp_path / "e.yaml", tiny(attack={"name": name, "trigger": given}))
        assert load(file).attack.trigger == wanted
