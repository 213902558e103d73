"""The example scripts, run as their docs say, and held to their one-machine versions."""

import difflib
import re
import shutil
import sys

import pytest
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


@pytest.mark.parametrize("name", ["regression", "lora", "ddp"])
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


def test_the_trainer_with_lora(example, spawn, bert):
    folder, _ = example("lora")
    command = (sys.executable, "federated.py")
    nodes = [spawn(*command, n, bert["model"], cwd=folder, env=ONE_THREAD) for n in range(2)]
    assert all(figures(node)[0] > 60 for node in nodes)  # Chance is 33.
    assert "clipping, and the detectors harm." in nodes[0].text
    rounds = log(folder / "run-0", 0, "round")
    assert len(rounds) == 3 and any(each.data["neighbours"]["1"]["weight"] for each in rounds)


@pytest.mark.slow
def test_a_two_rank_ddp_site(example, spawn):
    folder, _ = example("ddp")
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
