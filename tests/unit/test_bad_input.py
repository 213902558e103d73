"""Each mistake gets one message that names it, status 2, and no run folder."""

import json

import pytest
from support import ROOT, tiny, write

import peerward
from peerward.core.settings import assignments
from peerward.lab.experiment import load
from peerward.lab.plan import make_plan
from peerward.lab.sweep import load_sweep


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["defense.name=mab"], "Did you mean 'defence'"),
        (["training.epoch=3"], "Did you mean 'epochs'"),
        (["defence.name=krumm"], "Did you mean 'krum'"),
        (["graph.name=rings"], "Did you mean 'ring'"),
        (["transport=grcp"], "Did you mean 'grpc'"),
        (["task=gtsbr"], "Did you mean 'gtsrb'"),
        (["task=images"], "needs task.data"),
        (["task=gtsrb", "task.data=nowhere"], "nowhere does not exist"),
        (["task.name=absent:thing"], "Cannot import 'absent'"),
        (["task.name=plugins:blob"], "Did you mean 'blobs'"),
        (["task.depth=3"], "unexpected keyword argument 'depth'"),
        (["task.classes=5"], "does not fit the task"),
        (["task.train_size=3"], "shard of node 3 is empty"),
        (["task.train_size=9999"], "there are 512 samples"),
        (["training.rounds=0"], "'training.rounds' is 0"),
        (["training.rounds=yes"], "'rounds' cannot be true"),
        (["training.lr=.nan"], "finite"),
        (["training=3"], "mapping"),
        (["graph.nodes=99999999"], "10000"),
        (["graph={name: random-regular, nodes: 5, degree: 3}"], "product even"),
        (["graph={name: file, path: nowhere.txt}"], "nowhere.txt"),
        (["attack={name: ipm, attackers: 3}"], "'attack.attackers' is 3"),
        (["attack={name: ipm, attackers: [9]}"], "ids run from 0 to 3"),
        (["attack={name: ipm, attackers: 1.0}"], "no honest node"),
        (["attack={name: ipm, attackers: [1]}", "defence.defenders=[1]"], "attacker and as"),
        (["attack.attackers=0.2"], "'attack.name' is missing"),
        (["attack={name: patch, attackers: [1]}"], "stamps pictures"),
        (["task=digits", "attack={name: patch, attackers: [1], target: 10}"], "from 0 to 9"),
        (["task=digits", "attack={name: phrase, attackers: [1]}"], "for text tasks"),
        (["task={name: digits, model: resnet81}"], "Did you mean 'resnet"),
        (["task={name: digits, model: vit_b_32}"], "does not fit the task's inputs of 3×8×8"),
        (["defence={name: krum, beta: 0.34}"], "f=1 needs 5 inputs and has 3 at node 0, 1, 2, 3"),
        (["defence.name=flame", "training.participation=0.5"], "needs 3 inputs"),
        (["partition.alpha=0.1"], "needs 'name: dirichlet'"),
        (["device=cuda:99"], "GPUs"),
        (["transport=nccl"], "a GPU for each rank"),
        (["rounds"], "not key=value"),
        (["format=2"], "Upgrade"),
    ],
)
def test_a_wrong_setting(cli, tmp_path, changes, message):
    flags = [part for change in changes for part in ("--set", change)]
    status, _, error = cli(
        "run", write(tmp_path / "e.yaml", tiny()), "--out", tmp_path / "out", *flags
    )
    assert status == 2 and message in error and error.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must be a YAML mapping"),
        (b"task: [1\nseed: 2", "line 2"),
        (b"task: digits\nseed: 1\nseed: 2", "'seed' is given twice"),
        (b"task: digits\nseed: 1\nSeed: 2", "'seed' is given twice"),
        (b"task: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"task: caf\xe9", "not UTF-8"),
        (b"task: &a [*a]", "limit"),
        (b"task: " + b"[" * 5000, "not valid YAML"),
        (b"#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file(cli, tmp_path, content, message):
    (tmp_path / "e.yaml").write_bytes(content)
    status, _, error = cli("plan", tmp_path / "e.yaml")
    assert status == 2 and message in error


def test_a_file_as_people_type_it(tmp_path):
    text = "\ufeffTask: Digits\r\n\r\nGraph: {Name: Random_Regular}\r\n"
    text += "attack:\r\ntraining: {Batch-Size: 8, lr: 1e-3}\r\n"
    (tmp_path / "e.yaml").write_text(text, newline="")
    clean = {
        "task": {"name": "digits"},
        "graph": {"name": "random-regular"},
        "training": {"batch_size": 8, "lr": 0.001},
    }
    assert load(tmp_path / "e.yaml") == load(clean)
    assert load(clean).defence.name == "ward"


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    file = write(tmp_path / "a" / "e.yaml", {"task": {"name": "gtsrb", "data": "signs"}})
    monkeypatch.chdir(tmp_path)
    assert load(file).task.data == tmp_path / "a" / "signs"
    assert load(file, assignments(["task.data=signs"])).task.data == tmp_path / "signs"


def test_plan_prints_what_is_unmet_and_draws_the_graph(cli, tmp_path):
    file = write(tmp_path / "e.yaml", tiny(defence={"name": "krum", "beta": 0.34}))
    status, output, _ = cli("plan", file, "--json")
    assert status == 2 and "needs 5 inputs" in json.loads(output)["unmet"][0]
    status, output, _ = cli(
        "plan", file, "--set", "defence.beta=0.1", "--picture", tmp_path / "g.png"
    )
    assert status == 0 and "f is 0 at node 0, 1, 2, 3" in output
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("launch/**/[a-z]*.yaml")), ids=lambda path: path.name
)
def test_every_shipped_file_can_be_planned(path):
    sweep = path.parent.name in ("sweeps", "papers")
    experiments = [cell.experiment for cell in load_sweep(path, {}, {})] if sweep else [load(path)]
    assert len(experiments) == 448 or path.name != "cifar10.yaml"
    for experiment in experiments:
        assert load(experiment.resolved()) == experiment
        make_plan(experiment).require_met()


def test_the_version_is_the_changelogs_newest(cli):
    newest = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].split()[0]
    assert cli("--version")[:2] == (0, f"peerward {newest}\n") and peerward.__version__ == newest
