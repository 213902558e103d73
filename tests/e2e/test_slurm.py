"""The batch files of launch/slurm, on a real scheduler."""

import os
import tempfile
from pathlib import Path

import pytest
from relay import Proxy
from scripts import sites
from slurm import Cluster
from support import PEERWARD, ROOT, log, summary_of, tiny, until, write

pytestmark = pytest.mark.external
FILES = ROOT / "launch/slurm"


@pytest.fixture(scope="module")
def cluster(program, spawn):
    for name in ("munged", "slurmctld", "slurmd", "sbatch"):
        program(name)
    if os.getuid():
        pytest.skip("slurmd needs root")
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as home:
        started = Cluster(Path(home), spawn)
        yield started
        started.stop()


def test_an_experiment_runs_on_two_hosts(cluster, tmp_path):
    arguments = [write(tmp_path / "e.yaml", tiny()), "--out", tmp_path / "run"]
    port = sites(1)[0]["listen"].partition(":")[2]
    job = cluster.submit("-N2", FILES / "experiment.sbatch", *arguments, PROCS="2", PORT=port)
    cluster.completes(job)
    summary = summary_of(tmp_path / "run")
    assert len(summary["nodes"]) == 4 and summary["accuracy"] > 85


def test_a_sweep_runs_as_a_job_array(cluster, cli, tmp_path):
    grid = {"base": tiny(), "grid": {"defence.name": ["mean", "median"]}, "seeds": [0, 1]}
    arguments = [write(tmp_path / "sweep.yaml", grid), "--out", tmp_path / "sweep"]
    output = cluster.completes(cluster.submit("--array=0-2", FILES / "sweep.sbatch", *arguments))
    assert output.count("1 cells, 1 to run") == 2 and "2 cells, 2 to run" in output
    status, text, _ = cli("sweep", *arguments)
    assert status == 0 and "4 cells, 0 to run" in text


def test_a_site_behind_a_proxy_goes_on_after_pre_emption_and_a_time_limit(cluster, spawn, tmp_path):
    outside, inside = sites(2, closing_rounds=5)
    proxy = Proxy([int(outside["listen"].partition(":")[2])]).start()
    outside["neighbours"], inside["proxy"] = {1: "inbound"}, proxy.address
    del inside["listen"]
    task = {"task": "plugins:blobs", "defence": "mean", "training": {"rounds": 600}, "threads": 1}
    files = [write(tmp_path / f"{s['id']}/site.yaml", s | task) for s in (outside, inside)]
    neighbour = spawn(*PEERWARD, "node", files[0])
    job = cluster.submit("-w", "a", FILES / "site.sbatch", files[1])

    def trains_in_start(number):
        file = tmp_path / "1/run/nodes/1/events.jsonl"
        text = file.read_text() if file.exists() else ""
        starts = text.split('"kind": "start"')
        return len(starts) > number and '"kind": "round"' in starts[number]

    until(lambda: trains_in_start(1), 120)
    cluster.completes(cluster.submit("-w", "a", "-p", "urgent", "-c2", "--wrap", "true"))
    until(lambda: trains_in_start(2), 180)
    # This is the signal that SLURM sends a minute before the time limit.
    cluster.run("scancel", "--signal=TERM", job)
    assert "One model" in cluster.completes(job) and "One model" in neighbour.succeeds()
    assert cluster.facts(job, "Restarts") == ["2"] and proxy.requests
    assert [each.round for each in log(tmp_path / "1/run", 1, "round")][-1] == 600
