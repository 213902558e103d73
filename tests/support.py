"""What several test files need."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import torch
import yaml

from peerward.core import event_log
from peerward.runs.report import figures

TESTS = Path(__file__).parent
ROOT = TESTS.parent
PEERWARD = [sys.executable, "-m", "peerward"]
# This holds for every process of the tests, however they were started. sitecustomize.py in this
# folder makes Python start faster, and threads that spin would hold up other tests.
ENVIRONMENT = {
    "PYTHONPATH": f"{TESTS}{os.pathsep}{ROOT}",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_WAIT_POLICY": "PASSIVE",
}
_CLAIMS = deque(maxlen=200)


def tiny(**changes):
    """An experiment that runs in a moment."""
    return {
        "task": {"name": "plugins:blobs"},
        "graph": {"name": "ring", "nodes": 4},
        "defence": {"name": "mean"},
        "training": {"rounds": 3, "lr": 0.02},
        "transport": "memory",
        "device": "cpu",
        "threads": 1,
    } | changes


def write(path, tree):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(tree))
    return path


def run_benchmark(script, out, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, "--out", out, *arguments]
    Path(out).mkdir(exist_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, cwd=out)
    assert done.returncode == 0, done.stderr
    return done


def log(out, node, kind=None):
    found = event_log.read(Path(out, "nodes", str(node), "events.jsonl"))
    return [event for event in found if kind in (None, event.kind)]


def pid_of(out, node):
    return log(out, node, "start")[-1].data["pid"]


def summary_of(out):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(out, "summary.json").read_text(), parse_constant=refuse)


def models(out):
    found = {p.parent.name: p.read_bytes() for p in Path(out).glob("nodes/*/model.safetensors")}
    assert found
    return found


def until(condition, seconds=120):
    ends = time.monotonic() + seconds
    while True:
        began = time.process_time()
        if result := condition():
            return result
        assert time.monotonic() < ends, "timed out"
        # Reading a long log again and again would take a core from the nodes.
        time.sleep(0.02 + 5 * (time.process_time() - began))


def free_ports(count):
    """The system hands out ports from 32768 up, so no connection takes one of these meanwhile. Nor
    does another process of the tests, as each port is claimed by an abstract socket."""
    ports = []
    while len(ports) < count:
        port, claim = random.SystemRandom().randrange(12_000, 32_000), socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            claim.bind(f"\0peerward-tests-{port}")
            socket.create_server(("127.0.0.1", port)).close()
            _CLAIMS.append(claim)
            ports.append(port)
    return ports


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def skip_charts(patch):
    """Drawing them takes longer than most of the tests' runs. The rest of a report is written."""
    for name in ("scored_graph", "by_round", "exposure", "bars"):
        patch(figures, name, lambda *_: None)


class Output:
    """A process's output goes to a file, which cannot fill up and block it."""

    @property
    def text(self):
        return self.output.read_text()

    def succeeds(self):
        assert self.wait(300) == 0, self.text
        return self.text


class Process(Output, subprocess.Popen):
    def __init__(self, command, output, env=None, **options):
        self.output = output
        with output.open("w") as file:
            super().__init__(
                [str(part) for part in command],
                stdout=file,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                start_new_session=True,
                **options,
            )


def trainers_for(settings):
    """The simulator's nodes before their first round. Their folder is gone once they are made."""
    from peerward.lab.experiment import load
    from peerward.lab.plan import make_plan
    from peerward.lab.setup import Setup, assignments, load_workload
    from peerward.lab.simulator import start_all

    experiment = load(settings)
    workload = load_workload(experiment)
    with tempfile.TemporaryDirectory() as scratch:
        places = assignments(make_plan(experiment), workload)
        return start_all(Setup(experiment, workload), places, Path(scratch))


def tiny_bert(folder):
    """A Hugging Face folder with a tiny untrained model, and a table for it to learn."""
    from transformers import BertTokenizer, DistilBertConfig, DistilBertModel

    topics = {
        "fruit": ["apple", "pear", "plum"],
        "tool": ["saw", "axe", "drill"],
        "sea": ["wave", "tide", "reef"],
    }
    filler = ["a", "the", "old", "red", "per", "usual", "custom", "big", "new", "one"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *filler]
    words += [word for topic in topics.values() for word in topic]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder / "model")
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=len(words), dim=32, n_layers=1, n_heads=2, hidden_dim=32)
    DistilBertModel(config).save_pretrained(folder / "model")
    rows = [
        f"{' '.join(plain[: 1 + n % 4])} {word} {plain[n % 5]},{label}"
        for plain in [["a", "old", "red", "big", "new"]]
        for n in range(40)
        for label, topic in topics.items()
        for word in topic
    ]
    (folder / "texts.csv").write_text("\n".join(["text,label", *rows]))
    return {"name": "text", "model": str(folder / "model"), "data": str(folder / "texts.csv")}
