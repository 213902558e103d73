"""Programs, run folders and running nodes of the release 6aa89d1, beside today's code."""

import io
import subprocess
import sys
import tarfile

import pytest
import torch
from PIL import Image
from safetensors.torch import load
from scripts import sites
from support import PEERWARD, ROOT, TESTS, log, models, summary_of, tiny, write

import peerward
from peerward.defences.ward import rule
from peerward.defences.ward.charges import Charge
from peerward.defences.ward.triggers import TriggerTest

RELEASE = "6aa89d1"
# This uses every public name of the release, and the members that its docs list.
PROGRAM = """
import sys, torch, peerward

class Trusting(peerward.Rule):
    class Options(peerward.Rule.Options):
        share: float = 0.5

    def mix(self, view):
        self.memory["seen"] = len(self.seat.data) + len(self.seat.neighbours) + self.seat.node
        jitter = torch.rand((), generator=self.seat.rng(view.number, "own")) / self.memory["seen"]
        theirs = peerward.aggregate("median", list(view.inbox.values()))
        verdicts = {node: peerward.Verdict(None, False, "", 1.0) for node in view.inbox}
        return peerward.Decision(view.own.lerp(theirs, self.options.share + jitter), verdicts)

class Corner(peerward.Attack):
    watches = True

    @classmethod
    def backdoor(cls, options, task, seed):
        first = torch.tensor([0])
        return peerward.Backdoor(lambda x: x.index_fill(-1, first, 2.0), task.classes - 1)

    def lesson(self, number, start):
        stamp, size = self.planted.stamp, self.arena.bench.schema.size
        class Lesson:
            def batch(self, inputs, labels):
                return stamp(inputs), torch.ones_like(labels)
            def penalty(self, model):
                return sum(p.square().sum() for p in model.parameters()) / size
        return Lesson()

    def craft(self, move):
        return (move.trained + sum(move.honest.values())) / (1 + len(move.honest))

torch.set_num_threads(1)
base = {"graph": {"name": "complete", "nodes": 4}, "transport": "memory", "device": "cpu",
        "threads": 1, "training": {"rounds": 2, "epochs": 1}}
patch = {"task": "digits", "attack": {"name": "patch", "attackers": [3]}}
rules = ("mean", "mab", "ward", "swb-dm")
runs = {rule: patch | {"defence": {"name": rule, "defenders": [0]}} for rule in rules}
runs["unrepaired"] = patch | {"defence": {"name": "ward", "vaccine_share": 0}}
runs["own"] = {"task": "own_task:tumours", "defence": "__main__:Trusting",
               "attack": {"name": "__main__:Corner", "attackers": [1]}}
for name, changes in runs.items():
    summary = peerward.run(base | changes, f"{sys.argv[1]}/{name}", quiet=True)
    print(name, summary["accuracy"], summary["attack_success"], summary["hostile_refused"])
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The arguments with which a process runs the released code."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("not a git checkout with its history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"cwd": folder, "env": {"PYTHONPATH": f"{folder}:{folder}/examples:{TESTS}"}}


def test_a_program_gives_the_same_models(released, spawn, tmp_path):
    today = {"cwd": ROOT, "env": {"PYTHONPATH": f"{released['cwd']}/examples"}}
    old = spawn(sys.executable, "-c", PROGRAM, tmp_path / "old", **released)
    new = spawn(sys.executable, "-c", PROGRAM, tmp_path / "new", **today)
    before, now = (
        dict(line.split(" ", 1) for line in p.succeeds().splitlines()) for p in (old, new)
    )
    # The release repaired a model by editing its batches, so a repaired one has other weights.
    # That cost accuracy even where the attacker was refused, which today's repair must not.
    was, found, unrepaired = (
        torch.tensor(list(map(float, figures.split())))
        for figures in (before.pop("ward"), now.pop("ward"), before["unrepaired"])
    )
    torch.testing.assert_close(found, unrepaired, atol=1, rtol=0)
    torch.testing.assert_close(found[1:], was[1:], atol=1, rtol=0)
    assert found[0] > was[0] - 1
    assert before == now and "own" in now
    assert not list(tmp_path.glob("old/*/nodes/0/model.json"))
    for name in now:
        theirs, ours = (models(tmp_path / each / name) for each in ("old", "new"))
        if name == "unrepaired":  # `ward` adds states up in another order, which rounds otherwise.
            tensors = ({node: load(file) for node, file in each.items()} for each in (theirs, ours))
            torch.testing.assert_close(*tensors)
        else:
            assert theirs == ours


def test_a_run_folder_resumes_reports_and_exports_with_its_numbering(
    released, spawn, tmp_path, cli
):
    for n in range(40):
        (tmp_path / f"data/{1 + n % 4}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 50 * (n % 4) + n).save(tmp_path / f"data/{1 + n % 4}/{n}.png")
    task = {"name": "images", "data": str(tmp_path / "data"), "size": 8}
    file, out = write(tmp_path / "e.yaml", tiny(task=task)), tmp_path / "run"
    spawn(*PEERWARD, "run", file, "--out", out, **released).succeeds()
    before = models(out)
    assert cli("report", out)[0] == cli("export", out, "--out", tmp_path / "shipped")[0] == 0
    assert '"0",' in (tmp_path / "shipped/model.json").read_text()
    for _ in range(2):
        assert cli("run", file, "--out", out, "--resume")[0] == 0 and models(out) == before


STOPPED = """
import sys, peerward
from peerward.rules.ward import Ward

mix = Ward.mix
Ward.mix = lambda rule, view: mix(rule, view) if view.number < 4 else sys.exit()
peerward.run(*sys.argv[1:], quiet=True)
"""


def test_a_checkpoint_of_ward_resumes_with_its_refusals(released, spawn, tmp_path, monkeypatch):
    settings = tiny(task="digits", graph={"name": "complete", "nodes": 4}, defence="ward")
    settings["attack"] = {"name": "patch", "attackers": [3]}
    settings["training"] = {"rounds": 4, "epochs": 3}
    file, out = write(tmp_path / "e.yaml", settings), tmp_path / "run"
    spawn(sys.executable, "-c", STOPPED, file, out, **released).succeeds()
    before = log(out, 0, "round")[-1]
    # With no test left to find anything, only what the checkpoint holds can refuse a neighbour.
    monkeypatch.setattr(TriggerTest, "_charge", lambda *_: Charge(0.0, ""))
    screen = rule.screen
    monkeypatch.setattr(rule, "screen", lambda *given: {node: {} for node in screen(*given)})
    peerward.run(file, out, resume=True, quiet=True)
    after = log(out, 0, "round")[-1]
    assert (before.round, log(out, 0, "start")[-1].round, after.round) == (3, 3, 4)
    for event in (before, after):
        assert [n for n, verdict in event.data["neighbours"].items() if verdict["refused"]] == ["3"]
    assert "earlier rounds" in after.data["neighbours"]["3"]["reason"]


def test_a_released_node_and_a_new_one_mix(released, spawn, tmp_path):
    nodes, (old, new) = [], sites(2)
    for site, how in ((old, released), (new | {"network": {"wire": "compact"}}, {})):
        keys = {"task": "plugins:blobs", "training": {"rounds": 3, "lr": 0.02}, "threads": 1}
        file = write(tmp_path / f"{site['id']}/node.yaml", site | keys)
        nodes.append(spawn(*PEERWARD, "node", file, **how))
    for node, process in enumerate(nodes):
        process.succeeds()
        out = tmp_path / f"{node}/run"
        assert [len(event.data["neighbours"]) for event in log(out, node, "round")] == [1] * 3
        assert summary_of(out)["accuracy"] > 85 and not log(out, node, "dropped")
    assert nodes[1].text.count("node 0 runs an older release, so the link to it does without") == 1
