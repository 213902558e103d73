"""`make gpu-check`: every rule, attack and kind of task on a GPU, with no network.

Each group of checks runs in a process that is forked before the device is started. The results go
into one JSON file, and the status is 1 if any check failed.
"""

import argparse
import gc
import json
import os
import re
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import device_trainers
import torch
from language import tiny_llama
from lone_sites import cross_entropy, deliver, lone_site
from scripts import sites
from stacked_rounds import simulated
from support import log, models, tiny, tiny_bert
from table_data import loans, save
from torch import nn
from user_models import X, Y, with_norm

import peerward
from peerward.core import machine
from peerward.core.registry import BUILT_IN
from peerward.lab.experiment import load
from peerward.launch import bench
from peerward.launch.children import Children
from peerward.launch.demo import EXPERIMENT, run_demo
from peerward.launch.run import run_experiment
from peerward.net.messages import Message
from peerward.privacy import secure
from peerward.runs.report import page

GROUP_SECONDS, ALL_SECONDS = 300, 570
BASE = tiny(
    graph={"name": "complete", "nodes": 3}, training={"rounds": 2, "epochs": 1}, device="auto"
)
BLOBS = {"name": "plugins:blobs", "samples": 96}
HALF_TAKE_PART = {"rounds": 4, "epochs": 1, "participation": 0.6}
STACKED = {"rounds": 2, "epochs": 1, "optimizer": "sgd", "lr": 0.01, "batch_size": 4}
PICTURES = {"name": "digits", "train_size": 96, "test_size": 64}


def device():
    return machine.device_for("auto", 0)


def experiment(out, resume=False, **changes):
    summary = run_experiment(load(BASE | changes), out, resume, quiet=True)
    assert log(out, 0, "start")[-1].data["device"] == str(device()), "it ran on another device"
    assert not summary["fallen"] and not log(out, 0, "missing")
    return {"accuracy": summary["accuracy"]}


def mixing_devices_fails(_out):
    try:
        torch.ones(2, device=device()) + torch.ones(2)
    except RuntimeError:
        return {"name": torch.cuda.get_device_name() if device().type == "cuda" else "stand-in"}
    raise AssertionError("this device mixes with the CPU, so no other check means anything")


def joined(out, classifies):
    def loss(model, batch):
        outputs = model(batch[0])
        return nn.functional.cross_entropy(outputs, batch[1]) if classifies else outputs.var()

    site = sites(2, network={"startup": 0.01}, out=out)[0]
    # The second start goes on from the first one's checkpoint.
    for number in (1, 2):
        model = with_norm().to(device())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with peerward.join(model, site, audit=[(X, Y)], loss=loss, keep=optimizer) as peer:
            assert peer.rounds_done == number - 1
            loss(model, (X.to(device()), Y.to(device()))).backward()
            optimizer.step()
            peer.node.transport.mailbox.deliver(Message(1, number, peer.node.state))
            assert peer.sync()[1].scores
        assert log(out, 0, "start")[-1].device == str(device()), "it ran on another device"


def further_memory(work):
    """The most that the device holds during the work, beyond what it held before."""
    gc.collect()
    if device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    from stand_in import MEMORY

    MEMORY.peak = before = MEMORY.now
    work()
    return MEMORY.peak - before


def memory(out, neighbours, width):
    """A bfloat16 model under the default defence. Its gradients are the script's own."""
    layers = [nn.Linear(width, size) for size in [width] * 6 + [10]]
    model = nn.Sequential(*(part for each in layers for part in (each, nn.Tanh()))).bfloat16()
    batch = torch.randn(8, width).bfloat16().to(device()), torch.arange(8).to(device())
    optimizer = torch.optim.SGD(model.to(device()).parameters(), 0.1)
    cross_entropy(model, batch).backward()

    def rounds():
        site = lone_site(out, neighbours)
        with peerward.join(model, site, audit=[batch] * 4, loss=cross_entropy) as peer:
            for _ in range(2):
                optimizer.step()
                for sender in peer.neighbours:
                    deliver(peer, peer.node.spec.models.read(model).vector, sender)
                assert all(each.weight and each.scores for each in peer.sync().values())
        assert log(out, 0, "start")[-1].device == str(device()), "it ran on another device"

    size, further = sum(each.nbytes for each in model.parameters()), further_memory(rounds)
    assert size <= further <= 2 * size, f"it took {further / size:.2f} times the model"
    return {"model": size, "further": further}


def stacked(_out, task, training):
    """The simulator's training as one batch, beside one node after another."""
    settings = BASE | {"task": task, "graph": {"name": "ring", "nodes": 20}, "training": training}
    results, seconds = {}, {}
    for is_batched in (False, True):
        began = time.perf_counter()
        # TensorFloat-32 rounds far more coarsely than the comparison allows.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results[is_batched] = simulated(settings, is_batched)
        seconds["as one batch" if is_batched else "in turn"] = time.perf_counter() - began
    (alone, _, _), (batched, _, widths) = results.values()
    assert widths == [20] * training["rounds"] and batched[0]["vector"].device == device()
    for ours, theirs in zip(batched, alone, strict=True):
        torch.testing.assert_close(
            ours["vector"].cpu(), theirs["vector"].cpu(), rtol=1e-3, atol=1e-4
        )
    return {"seconds by way": seconds}


def private_noise(_out, values):
    gradient = torch.zeros(values).to(device())
    began = time.perf_counter()
    assert 0.9 < secure.noised(gradient, 1.0).std().item() < 1.1
    return {"values a second": values / (time.perf_counter() - began)}


def resumed(out):
    """Every node loses its last checkpoint, and so runs its last round again."""
    experiment(out, task=BLOBS, defence="ward", transport="grpc")
    whole = models(out)
    for file in out.glob("nodes/*/checkpoint.safetensors"):
        file.unlink()
    experiment(out, True, task=BLOBS, defence="ward", transport="grpc")
    assert log(out, 0, "start")[-1].round == 1
    assert models(out) == whole, "the resumed run ends with other bits"


def demo(out):
    EXPERIMENT["device"] = "auto"
    run_demo(out, print)
    summaries = {p.parent.name: json.loads(p.read_text()) for p in out.rglob("summary.json")}
    success = {name: summary["attack_success"] for name, summary in summaries.items()}
    assert all(
        log(p.parent, 0, "start")[-1].device == str(device()) for p in out.rglob("plan.json")
    )
    assert min(success.values()) < 10 < max(success.values()), success
    return {"attack_success": success}


def swapped(_out, transport, size):
    """With the device named, a node that cannot use it fails."""
    wanted = "cuda" if device().type == "cuda" else "auto"
    return bench.measure_here(*bench.cases(transport, size, "1", 3, wanted))


def timed_rules(_out, values):
    matrix, times = torch.randn(20, values).to(device()), {}
    for rule in ("median", "trimmed-mean", "multi-krum", "geometric-median", "swb"):
        for _ in range(2):
            began = time.perf_counter()
            result = peerward.aggregate(rule, matrix)
            assert result.device == device() and result.abs().max().item() < 10
            times[rule] = time.perf_counter() - began
    return {"seconds for 20 states": times}


def groups(text, causal, table, stand_in, large):
    """Each is a dict of checks. Those that fork nodes need a process that has not trained."""
    text, audits = text | {"train_size": 96, "test_size": 32}, {"defenders": 1.0}
    causal = causal | {"train_size": 24, "test_size": 2, "max_tokens": 12}

    def run(nodes=2, **changes):
        return partial(experiment, graph={"name": "complete", "nodes": nodes}, **changes)

    def attacked(name):
        on_text = name in ("phrase", "embedding-fusion")
        keys = {"name": name, "attackers": [1]} | ({"source": 2} if on_text else {})
        keys |= {"brightness": 0.3} if name == "edge-case" else {}
        if name in ("poison", "poison-evader"):
            keys |= {"edit": "backdoors:edit_class", "success": "backdoors:turns_class"}
        defence = "ward" if name in ("patch", "phrase", "payload") else "mean"
        on_answers = dict.fromkeys(("payload", "hidden-payload", "stock-sentence"), causal)
        task = {"columns": BLOBS, **on_answers}.get(name, text if on_text else PICTURES)
        return run(
            3 if defence == "mean" else 2,
            task=task,
            attack=keys,
            defence=defence,
        )

    yield {"device": mixing_devices_fails} | {
        f"rule {name}": run(3, task=BLOBS, defence={"name": name, "on_unmet": "force"} | audits)
        for name in BUILT_IN["defence"]
    }
    yield {f"attack {name}": attacked(name) for name in BUILT_IN["attack"]}
    kinds = ("token ids", "dict samples", "two inputs", "sorted stream", "half")
    yield {
        "mab on pictures": run(task=PICTURES, defence={"name": "mab"} | audits),
        "mab on text with LoRA": run(task=text | {"lora": True}, defence={"name": "mab"} | audits),
        **{
            kind: run(task={"name": "user_models:task", "kind": kind}, defence="ward")
            for kind in kinds
        },
        "regression": run(task="user_models:regression", defence="ward"),
        "table": run(task=table, defence="ward", attack={"name": "columns", "attackers": [1]}),
        "table regression": run(task=table | {"label_column": "age"}, defence="ward"),
        "compact": run(task=BLOBS, defence="ward", network={"wire": "compact"}, closing_rounds=1),
        "privacy": run(task=PICTURES, defence="ward", privacy={"epsilon": 8, "audit_rows": 24}),
        "quorum": run(
            3, task=BLOBS, network={"quorum": 0.5, "slow_sites": [0, 1]}, training=HALF_TAKE_PART
        ),
        "bench rules": partial(timed_rules, values=1000 if stand_in else 545_098),
        "private noise": partial(private_noise, values=10_000 if stand_in else 100_000_000),
        "stacked training": partial(
            stacked, task=PICTURES if stand_in else "digits", training=STACKED
        ),
        "join a classifier": partial(joined, classifies=True),
        "join with a loss": partial(joined, classifies=False),
        **{
            f"memory, degree {count}": partial(
                memory, neighbours=count, width=4096 if large else 512
            )
            for count in (1, 4)
        },
    }
    transports = ["grpc", "gloo"] + ["nccl"] * (torch.cuda.device_count() > 1)
    yield {
        **{f"text over {kind}": run(task=text, transport=kind) for kind in transports},
        "resume": resumed,
        # Over these transports states wait in host memory.
        "evader over grpc": run(
            3,
            task=PICTURES,
            transport="grpc",
            defence="ward",
            attack={"name": "evader", "attackers": [1]},
            network={"wire": "compact"},
        ),
        "a user's rule over grpc": run(task=BLOBS, transport="grpc", defence="plugins:Spy"),
        **{
            f"bench {kind}": partial(swapped, transport=kind, size="1MB" if stand_in else "268MB")
            for kind in transports
        },
    }
    yield device_trainers.checks(text["model"], "cpu" if stand_in else "cuda")
    yield {"demo": demo}


def run_group(checks, scratch, pipe):
    for name, check in checks.items():
        began = time.monotonic()
        try:
            result = {"passed": True, **(check(scratch / name) or {})}
        except Exception:
            result = {"passed": False, "error": traceback.format_exc(-8)}
        pipe.send(result | {"seconds": round(time.monotonic() - began, 1)})


def main(given):
    os.environ["HF_HUB_OFFLINE"] = "1"
    machine.keep_cuda_unstarted()
    torch.set_num_threads(1)
    if given.stand_in:
        import stand_in

        machine.device_for, page.write_report = lambda *_: stand_in.DEVICE, lambda _: None
    elif not torch.cuda.device_count():
        sys.exit("torch sees no GPU. To try the checks without one, add --stand-in.")
    results, deadline = {}, time.monotonic() + ALL_SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        text, causal = tiny_bert(Path(scratch)), tiny_llama(Path(scratch, "llama"))
        rows = save(Path(scratch, "loans.csv"), loans(80))
        table = {"name": "table", "data": rows, "label_column": "late"}
        for checks in groups(
            text, causal, table, given.stand_in, given.large or not given.stand_in
        ):
            checks = {n: check for n, check in checks.items() if re.search(given.only, n)}
            ends = min(time.monotonic() + GROUP_SECONDS, deadline)
            with Children() as children:
                child = children.fork(partial(run_group, checks, Path(scratch)))
                for name in checks:
                    answered = child.pipe.poll(max(0, ends - time.monotonic()))
                    lost = {"passed": False, "error": "It crashed, or its group ran out of time."}
                    result = results[name] = (answered and child.receive()) or lost
                    print(name, result.get("error") or f"passed in {result['seconds']} s", sep=": ")
                    sys.stdout.flush()
    given.out.parent.mkdir(parents=True, exist_ok=True)
    facts = {"torch": torch.__version__, "gpus": torch.cuda.device_count(), "checks": results}
    given.out.write_text(json.dumps(facts, indent=2))
    sys.exit(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--stand-in", action="store_true", help="Computes on the CPU.")
    parser.add_argument("--large", action="store_true", help="Uses a GPU's sizes on the stand-in.")
    parser.add_argument("--only", default="", help="A pattern for the checks' names.")
    main(parser.parse_args())
