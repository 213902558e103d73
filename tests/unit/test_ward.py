import json
import random

import plugins
import pytest
import torch
from support import log, tiny

import peerward
from peerward.core.machine import CPU
from peerward.defences.ward import evidence
from peerward.defences.ward.trial import Trial
from peerward.defences.ward.triggers import TriggerTest
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.net.peer_pb2 import Trigger

pytestmark = pytest.mark.usefixtures("no_reports")


def digits(attack, rounds=3, **changes):
    graph, training = {"name": "complete", "nodes": 4}, {"rounds": rounds, "epochs": 3}
    return (
        tiny(task="digits", graph=graph, defence="ward", attack=attack, training=training) | changes
    )


@pytest.mark.parametrize(
    "attack",
    [
        {"name": "patch", "attackers": [3], "target": 2},
        {"name": "patch", "attackers": [1, 2, 3]},
        {"name": "blend", "attackers": [3], "opacity": 0.3},
        {"name": "one-class", "attackers": [3]},
        {"name": "framer", "attackers": [3], "steps": 20},
    ],
    ids=["patch", "surrounded", "blend", "one-class", "framer"],
)
def test_backdoors_are_convicted_and_honest_nodes_are_not(tmp_path, attack):
    summary = peerward.run(digits(attack), tmp_path)
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    assert summary["attack_success"] < 10 and summary["accuracy"] > 85
    found = log(tmp_path, 0, "trigger")[0].data
    assert found["target"] == attack.get("target", 7) and set(found["convicted"]) <= set(
        attack["attackers"]
    )


def test_the_evader_looks_less_guilty_than_the_plain_attacker(tmp_path):
    def guilt(name):
        peerward.run(digits({"name": name, "attackers": [3]}, rounds=2), tmp_path / name)
        rounds = [event for node in range(3) for event in log(tmp_path / name, node, "round")]
        scores = [event.data["neighbours"]["3"]["scores"] for event in rounds]
        return torch.tensor([[each["guilt"], each["slope"]] for each in scores]).sum(0)

    assert (guilt("evader") < 0.8 * guilt("patch")).all()


def test_a_trigger_travels_to_a_node_that_has_stopped_searching(tmp_path, monkeypatch):
    search = TriggerTest._search

    def at_one_node(test, *arguments):
        return search(test, *arguments) if test._context.node == 1 else None

    monkeypatch.setattr(TriggerTest, "_search", at_one_node)
    peerward.run(digits({"name": "patch", "attackers": [3]}), tmp_path)
    found = log(tmp_path, 0, "trigger")[0]
    assert found.round > 1 and (found.data["origin"], found.data["convicted"]) == (1, [3])


@pytest.mark.parametrize(
    ("messages", "detail"),
    [
        ([b"\xff\xff"], "not a Trigger"),
        ([Trigger(target=99).SerializeToString()], "not a class"),
        ([Trigger(target=1, source=1).SerializeToString()], "not another class"),
        ([Trigger(source=99).SerializeToString()], "not another class"),
        ([Trigger(mask=bytes(9999), pattern=bytes(9999)).SerializeToString()], "size of an input"),
        ([Trigger(mask=b"\xff" * 64, pattern=bytes(64)).SerializeToString()], "covers too much"),
        ([Trigger(mask=bytes(64), pattern=bytes(64)).SerializeToString()] * 3, "only the first"),
    ],
)
def test_a_bad_trigger_is_dropped_and_the_state_is_kept(tmp_path, monkeypatch, messages, detail):
    class Liar(peerward.Attack):
        def evidence(self, move):
            return tuple(messages)

    monkeypatch.setattr(plugins, "Liar", Liar, raising=False)
    attack = {"name": "plugins:Liar", "attackers": [1]}
    task = {"name": "digits", "train_size": 128, "test_size": 32}
    peerward.run(tiny(task=task, defence="ward", attack=attack, training={"rounds": 1}), tmp_path)
    assert detail in log(tmp_path, 0, "dropped")[0].data["detail"]
    assert log(tmp_path, 0, "round")[0].data["neighbours"]["1"]["weight"] > 0


def test_a_trigger_that_a_neighbour_repeats_is_tried_once(tmp_path, monkeypatch):
    class Repeater(peerward.Attack):
        def evidence(self, move):
            return (Trigger(mask=bytes(64), pattern=bytes(64)).SerializeToString(),)

    heard, replay = [], Trial.replay
    monkeypatch.setattr(plugins, "Repeater", Repeater, raising=False)
    monkeypatch.setattr(Trial, "replay", lambda *given: heard.extend(given[2]) or replay(*given))
    attack = {"name": "plugins:Repeater", "attackers": [1]}
    task = {"name": "digits", "train_size": 128, "test_size": 32}
    peerward.run(tiny(task=task, defence="ward", attack=attack, training={"rounds": 3}), tmp_path)
    # It has two neighbours on the ring.
    assert [exhibit.origin for exhibit in heard].count(1) == 2


@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_trigger_fuzz_gives_a_usable_trigger_or_a_reason(bert, kind):
    workload = load_workload(load({"task": bert if kind == "text" else "digits"}))
    task, rng = workload.task, random.Random(0)
    searcher, model = evidence.searcher_for(task, CPU, 0.02), workload.build_model().eval()
    seeds = [
        Trigger(target=1, tokens=[6, 7]),
        Trigger(target=1, source=0, mask=b"\x08" * 64, pattern=bytes(64)),
        Trigger(target=1, embedding=[0.01] * 32),
        Trigger(target=1, mask=b"\x08" * 64, pattern=bytes(64)),
    ]
    outcomes = set()
    for _ in range(600):
        message = bytearray(rng.choice(seeds).SerializeToString())
        message[rng.randrange(len(message))] = rng.randrange(256)
        try:
            trigger = evidence.decode(bytes(message), searcher, task.classes)
        except ValueError:
            outcomes.add("dropped")
        else:
            with torch.no_grad():
                logits = task.logits(model, trigger(task.prepare(workload.train.inputs[:2])))
            assert logits[:, trigger.target].isfinite().all()
            outcomes.add("usable")
    assert outcomes == {"dropped", "usable"}


def test_a_node_with_little_data_says_so_and_clips(tmp_path):
    task, attack = (
        {"name": "plugins:blobs", "train_size": 40},
        {"name": "gaussian", "attackers": [1], "scale": 400},
    )
    peerward.run(tiny(task=task, defence="ward", attack=attack), tmp_path)
    assert [e.data["text"] for e in log(tmp_path, 0, "warning")] == [
        "checks only clipping, since it has 10 samples and ward needs 24"
    ]
    weights = log(tmp_path, 0, "round")[0].data["neighbours"]
    assert weights["1"]["weight"] < 0.01 and weights["3"]["weight"] == pytest.approx(1 / 3)


def test_audit_ranks_a_backdoored_model_first(cli, tmp_path):
    peerward.run(
        digits(
            {"name": "patch-fusion", "attackers": [2], "train_value": 2},
            defence="oracle",
            graph={"name": "ring", "nodes": 5},
        ),
        tmp_path,
    )
    status, output, _ = cli("audit", tmp_path, "--json", "--seed", 0)
    first, *others = json.loads(output)
    assert status == 0 and "nodes/2/" in first["model"] and first["finding"]
    assert [row["finding"] for row in others] == [""] * 4
    (tmp_path / "pickled.safetensors").write_bytes(b"\x80\x04K\x01.")
    assert cli("audit", tmp_path / "pickled.safetensors")[0] == 2
    assert (
        "does not fit"
        in cli("audit", tmp_path / "nodes/0/model.safetensors", "--task", "plugins:blobs")[2]
    )
