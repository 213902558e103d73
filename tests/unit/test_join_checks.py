"""What `join` refuses before any training, what it infers, and what it leaves untouched."""

import copy
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lone_sites import cross_entropy, lone_site
from scripts import sites
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from user_models import TASKS, X, Y, mlp, with_norm

import peerward
from peerward import InputError, RunError
from peerward.core.machine import CPU
from peerward.core.randomness import global_generators, state_of
from peerward.net.messages import Message
from peerward.runs import checkpoint
from peerward.runs.kept import pack, unpack

BATCHES = list(DataLoader(TensorDataset(X, Y), 32))
OWN_MODEL = mlp()
ANY_MODEL = "clipping, and the detectors harm, weights."


@pytest.fixture
def join(tmp_path):
    """Joins as node 0, whose two neighbours never come."""

    def start(model=None, site=None, **arguments):
        keys = lone_site(tmp_path / "run", neighbours=2) | (site or {})
        arguments = {"audit": BATCHES, "loss": cross_entropy} | arguments
        return peerward.join(mlp() if model is None else model, keys, **arguments)

    return start


def named(module, name="Wrapper"):
    """A model of a class from a library that is not installed here."""
    return type(name, (nn.Sequential,), {"__module__": module})(mlp())


class Unsaveable:
    load_state_dict = None

    def state_dict(self):
        return {"function": print}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": mlp}, "the model itself"),
        ({"model": mlp().requires_grad_(False)}, "nothing to train"),
        ({"model": nn.LazyLinear(3)}, "run one batch"),
        ({"model": named("torch.distributed.fsdp._fully_shard")}, "FSDP"),
        ({"model": named("deepspeed.runtime.engine")}, "DeepSpeed"),
        ({"model": named("bitsandbytes.nn.modules")}, "quantised"),
        ({"model": nn.Sequential(torch.ao.nn.quantized.dynamic.Linear(8, 8), mlp())}, "quantised"),
        ({"local": "haed.*"}, "matches no name"),
        ({"audit": None}, "Give audit="),
        ({"audit": []}, "no batches"),
        ({"audit": X}, "list of batches"),
        ({"loss": None}, "Give loss="),
        ({"loss": nn.CrossEntropyLoss()}, "Wrap it"),
        ({"loss": functional.cross_entropy}, r"loss\(model, batch\)"),
        ({"loss": lambda model, batch: model(batch[0])}, "must return a scalar"),
        ({"loss": lambda model, batch: model(batch[0]).sum() * torch.nan}, "is nan"),
        ({"loss": lambda _, batch: cross_entropy(OWN_MODEL, batch)}, "whatever model"),
        ({"logits": lambda _, batch: OWN_MODEL(batch[0])}, "logits= gives the same"),
        ({"logits": lambda batch: batch}, r"logits\(model, batch\)"),
        ({"keep": [3]}, "no state_dict"),
        ({"keep": Unsaveable()}, "Unsaveable cannot be kept"),
        ({"site": {"neighbors": {}}}, "Did you mean 'neighbours'"),
        ({"site": {"id": None}}, "has no 'id'"),
        ({"site": {"listen": None, "neighbours": {1: "inbound"}}}, "both only dial out"),
        ({"site": {"listen": "0.0.0.0:7400"}}, "certificates are needed"),
        ({"site": {"graph": "ring"}}, "has no 'graph'"),
        ({"site": {"defence": "oracle"}}, "know the attackers"),
        ({"site": {"defence": {"name": "krum", "f": 1}}}, "needs 5 inputs and has 3"),
        ({"site": {"defence": "mab"}, "loss": lambda m, b: m(b[0]).mean()}, "mab probes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_with_its_fix(join, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        join(**arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "checks"),
    [
        ({}, ANY_MODEL),
        ({"audit": TensorDataset(X, Y)}, ANY_MODEL),
        ({"audit": iter(BATCHES)}, ANY_MODEL),
        ({"audit": (X[:9], Y[:9])}, ANY_MODEL),
        ({"loss": lambda model, batch: model(batch[0]).square().mean()}, ANY_MODEL),
        ({"model": mlp(10)}, "clipping, and the detectors harm, slopes, weights."),
        (
            {
                "audit": [{"id": y * 0, "class": y, "a": {"b": x}} for x, y in BATCHES],
                "loss": lambda model, batch: cross_entropy(
                    model, (batch["a"]["b"], batch["class"])
                ),
                "logits": lambda model, batch: model(batch["a"]["b"]),
            },
            ANY_MODEL,
        ),
        ({"site": {"defence": "mean"}, "audit": None, "loss": None}, "none that use"),
    ],
)
def test_it_says_once_which_checks_are_on(join, capsys, arguments, checks):
    join(**arguments).close()
    assert capsys.readouterr().err.count(checks) == 1


@pytest.mark.parametrize(
    "kind", ["pruned", "scripted", "compiled", "weight norm", "frozen body", "large column"]
)
def test_an_audit_leaves_gradients_modes_and_generators_as_they_were(join, kind):
    def loss(model, batch):
        random.random(), np.random.rand(), torch.rand(1)
        return cross_entropy(model, batch)

    def snapshot():
        gradients = [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()]
        states = [state_of(source) for source in [*global_generators(CPU), order]]
        drawn = [s.tolist() if isinstance(s, torch.Tensor) else pack(s) for s in states]
        return gradients, [module.training for module in model.modules()], drawn

    model, order = TASKS[kind]().model(), torch.Generator()
    next(model.children()).eval()
    loader = DataLoader(TensorDataset(X, Y), 32, shuffle=True, generator=order)
    cross_entropy(model, BATCHES[0]).backward()
    before = snapshot()
    with join(model, audit=loader, loss=loss) as peer:
        torch.optim.SGD(model.parameters(), 0.1).step()
        trained = copy.deepcopy(model.state_dict())
        for sender in (1, 2):
            peer.node.transport.mailbox.deliver(Message(sender, 1, peer.node.state))
        with torch.inference_mode(), torch.autocast("cpu"):
            verdicts = peer.sync()
        assert "weights" in verdicts[1].scores and snapshot() == before
        assert any(not torch.equal(t, trained[name]) for name, t in model.state_dict().items())
    with pytest.raises(RunError, match="closed"):
        peer.sync()


def test_a_checkpoint_that_does_not_fit_the_script_is_named(join):
    def frozen():
        return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), mlp())

    model = frozen()
    peer = join(model, keep=[torch.optim.Adam(model.parameters())])
    peer.sync()
    model.requires_grad_()
    with pytest.raises(InputError, match="was frozen at join"):
        peer.sync()
    with pytest.raises(RunError, match=r"mixed with nobody.*node 1 \(down\)"):
        peer.close()
    model[0].requires_grad_(False)
    for other, message in ((with_norm(), "another model"), (model, r"differs in keep\[0\]")):
        with pytest.raises(InputError, match=message):
            join(other)
    with pytest.raises(InputError, match="frozen weights differ"):
        join(frozen(), keep=[torch.optim.Adam(model.parameters())])


def test_a_folder_or_a_port_in_use_is_refused(join, tmp_path, monkeypatch):
    monkeypatch.setattr("peerward.joining.folder.ORPHAN_SECONDS", 0)
    site = sites(2)[0] | {"out": tmp_path / "run"}
    with join(site=site):
        with pytest.raises(InputError, match="Another peerward is running"):
            join()
        with pytest.raises(InputError, match="Cannot listen"):
            join(site=site | {"out": tmp_path / "other"})


def test_sites_with_other_models_are_both_told_by_join(tmp_path):
    def start(site):
        with pytest.raises(InputError, match=r"No neighbour agrees.*model is"):
            peerward.join(nn.Linear(8, 2 + site["id"]), site | {"out": tmp_path})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(start, sites(2, defence="mean")))


def test_a_large_array_is_kept_at_its_own_size(tmp_path):
    array = np.random.default_rng(0).normal(size=(500, 2000)).T
    checkpoint.save(tmp_path / "c", {"state": pack({"replay": array})})
    assert np.array_equal(unpack(checkpoint.load(tmp_path / "c", CPU)["state"])["replay"], array)
    assert (tmp_path / "c").stat().st_size < 1.01 * array.nbytes


def test_kept_states_come_back_with_their_types(tmp_path):
    state = {0: (1.5, None), "c": Counter({2: 1}), "s": {1}, "inf": -np.inf, "n": np.float32(2)}
    checkpoint.save(tmp_path / "c", {"state": pack(state | {"a": np.arange(2, dtype="uint32")})})
    loaded = unpack(checkpoint.load(tmp_path / "c", CPU)["state"])
    assert loaded.pop("a").dtype == "uint32" and loaded == state
    assert [type(value) for value in loaded.values()] == [type(v) for v in state.values()]
