"""The example scripts, run as their docs say, and held to their one-machine versions."""

import difflib
import re
import shutil
import sys

import pytest
from language import pretrain, tiny_llama
from scripts import sites
from support import ROOT, log, write

from peerward.joining.settings import read_settings

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def example(tmp_path):
    """A copy of an example, with site files on free ports."""

    def copy(name):
        folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
        keys = sites(len(list(folder.glob("site-*.yaml"))))
        for site in keys:
            write(folder / f"site-{site['id']}.yaml", site | {"out": f"run-{site['id']}"})
        return folder, keys

    return copy


def figures(process):
    return [float(text) for text in re.findall(r"test \w+ ([\d.]+)", process.succeeds())]


@pytest.mark.parametrize(
    "name", ["regression", "lora", "ddp", "fsdp", "accelerate", "lightning", "sft", "dpo", "qlora"]
)
def test_each_differs_from_its_one_machine_version_by_at_most_four_lines(name):
    folder = ROOT / "examples" / name
    before, after = (
        (folder / f).read_text().split("\n") for f in ("one_machine.py", "federated.py")
    )
    added = [line for line in difflib.ndiff(before, after) if line[0] == "+" and line[1:].strip()]
    assert 0 < len(added) <= 4 and len(after) >= len(before)
    for file in folder.glob("site-*.yaml"):
        assert read_settings(file, ranked=False).site.credentials() is None


def test_the_regression_refuses_a_peer_that_sends_noise(example, spawn):
    folder, _ = example("regression")
    noise = "    [p.data.normal_() for p in model.parameters()]\n    peer.sync()"
    script = (folder / "federated.py").read_text()
    (folder / "noise.py").write_text(script.replace("    peer.sync()", noise))
    *honest, hostile = (
        spawn(sys.executable, name, part, cwd=folder, env=ONE_THREAD)
        for part, name in enumerate(["federated.py", "federated.py", "noise.py"])
    )
    assert all(figures(process)[0] < 62 for process in honest) and figures(hostile)
    verdicts = [event.data["neighbours"] for event in log(folder / "run-0", 0, "round")]
    assert [(v["1"]["refused"], v["2"]["refused"]) for v in verdicts] == [(False, True)] * 20
    assert log(folder / "run-0", 0)[-1].kind == "done"


def refusals_by_node_0(folder):
    verdicts = [event.data["neighbours"] for event in log(folder / "run-0", 0, "round")]
    return [{node for node, verdict in each.items() if verdict["refused"]} for each in verdicts]


def spoil(folder, line, addition):
    """Writes hostile.py, which is the example with an addition before this line."""
    script = (folder / "federated.py").read_text()
    assert script.count(line) == 1
    (folder / "hostile.py").write_text(script.replace(line, f"{addition}\n{line}"))


NOISE = "[p.data.normal_(0, 3) for p in {}.parameters() if p.requires_grad]"
HOSTILE = {
    "accelerate": ("    peer.sync()", "    " + NOISE.format("model")),
    "lightning": (
        "    def configure_optimizers",
        f"    def on_before_optimizer_step(self, _): {NOISE.format('self')}",
    ),
}


@pytest.mark.parametrize(
    "name", ["accelerate", pytest.param("lightning", marks=pytest.mark.external)]
)
def test_a_framework_learns_and_refuses_a_peer_that_sends_noise(example, spawn, name):
    folder, _ = example(name)
    spoil(folder, *HOSTILE[name])
    *honest, hostile = (
        spawn(sys.executable, script, part, cwd=folder, env=ONE_THREAD)
        for part, script in enumerate(["federated.py", "federated.py", "hostile.py"])
    )
    assert all(figures(process)[0] > 83 for process in honest) and figures(hostile)
    assert refusals_by_node_0(folder) == [{"2"}] * 10
    assert "slopes" in honest[0].text


@pytest.mark.external
@pytest.mark.parametrize("name", ["sft", "dpo", "qlora"])
def test_trl_refuses_a_peer_that_sends_noise(example, spawn, tmp_path, name):
    folder, _ = example(name)
    for site in sites(3):
        write(folder / f"site-{site['id']}.yaml", site | {"out": f"run-{site['id']}"})
    hook = "from torch.optim.optimizer import register_optimizer_step_post_hook as after_step"
    noise = f"after_step(lambda *_: {NOISE.format('trainer.model')})"
    spoil(folder, "trainer.train()", f"{hook}\n{noise}")
    sums = [f"What is {a} and {b} ? It is {a + b}" for a in range(8) for b in range(8)]
    tiny_llama(tmp_path, " ".join([*sums, "Who knows"]))
    pretrain(tmp_path / "model", sums)
    *honest, hostile = (
        spawn(sys.executable, script, part, tmp_path / "model", cwd=folder, env=ONE_THREAD)
        for part, script in enumerate(["federated.py", "federated.py", "hostile.py"])
    )
    assert all("sentences" in process.succeeds() for process in honest) and hostile.succeeds()
    assert refusals_by_node_0(folder) == [{"2"}] * 3
    # Only the adapters travel: 2 layers, with 2 matrices of 32 by 32 each, at rank 8.
    assert log(folder / "run-0", 0, "round")[-1].data["bytes_received"] <= 2 * 4 * (4 * 2 * 32 * 8)


def test_the_trainer_with_lora(example, spawn, bert):
    folder, _ = example("lora")
    command = (sys.executable, "federated.py")
    nodes = [spawn(*command, n, bert["model"], cwd=folder, env=ONE_THREAD) for n in range(2)]
    assert all(figures(node)[0] > 60 for node in nodes)  # Chance is 33.
    assert "clipping, and the detectors harm." in nodes[0].text
    rounds = log(folder / "run-0", 0, "round")
    assert len(rounds) == 3 and any(each.data["neighbours"]["1"]["weight"] for each in rounds)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_site_of_two_ranks(example, spawn, name):
    folder, _ = example(name)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone")
    options = {"cwd": folder, "env": ONE_THREAD}
    jobs = [
        spawn(
            *torchrun,
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={2 - n}",
            "federated.py",
            n,
            **options,
        )
        for n in range(2)
    ]
    first, second = figures(jobs[0])
    assert first == second > 80 and figures(jobs[1])[0] > 80
    assert (
        sum(e.data["neighbours"]["1"]["weight"] > 0 for e in log(folder / "run-0", 0, "round")) > 7
    )
