"""A script's optimiser, teacher and layers stay in step with its peer, or it is told why not."""

import copy

import pytest
import torch
from lone_sites import alone, cross_entropy, deliver, flat, lone_site, train
from safetensors.torch import load_file
from scripts import same
from support import log, tiny
from torch import nn
from user_models import X, Y, mlp

import peerward
from peerward import InputError, RunError

BATCHES = list(zip(X.split(60), Y.split(60), strict=True))
WITH_NAN = [*BATCHES[:2], (X[:4] * torch.nan, Y[:4]), *BATCHES[2:]]


def seeded_mlp():
    torch.manual_seed(0)
    return mlp()


class Masters:
    """Float32 master weights, a tensor each or all in one, which its state does not hold."""

    def __init__(self, parameters, is_flat=False):
        self.own, self.is_flat = list(parameters), is_flat
        self.masters = [each.requires_grad_() for each in self.copies(self.own)]
        self.inner = torch.optim.Adam(self.masters, 0.001)
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def copies(self, tensors):
        copies = [each.detach().float().clone() for each in tensors]
        return [torch.cat([each.flatten() for each in copies])] if self.is_flat else copies

    def zero_grad(self):
        for parameter in self.own:
            parameter.grad = None

    @torch.no_grad()
    def step(self):
        for master, gradient in zip(
            self.masters, self.copies(p.grad for p in self.own), strict=True
        ):
            master.grad = gradient
        self.inner.step()
        parts = (
            self.masters[0].split([p.numel() for p in self.own]) if self.is_flat else self.masters
        )
        for parameter, part in zip(self.own, parts, strict=True):
            parameter.copy_(part.view_as(parameter))


class TwoSequences(torch.optim.Optimizer):
    """As in Lookahead or a schedule-free optimiser, each step ends near a sequence in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            sequence = self.state[parameter].setdefault("z", parameter.clone())
            parameter.lerp_(sequence.sub_(0.01 * parameter.grad), 0.95)


OPTIMISERS = {
    "masters": Masters,
    "flat masters": lambda parameters: Masters(parameters, is_flat=True),
    "two sequences": TwoSequences,
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.001),
}


def half_loss(model, batch):
    return cross_entropy(model, (batch[0].to(next(model.parameters())), batch[1]))


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_the_next_step_does_not_undo_a_sync(tmp_path, name, is_kept):
    model = seeded_mlp().to(torch.bfloat16 if "masters" in name else torch.float32)
    optimizer = OPTIMISERS[name](model.parameters())
    with peerward.join(
        model, lone_site(tmp_path, defence="mean"), keep=[optimizer] * is_kept
    ) as peer:
        for _ in range(2):
            train(model, optimizer, BATCHES, half_loss)
            sent = flat(model)
            deliver(peer, sent + 0.2)
            peer.sync()
            mixed = flat(model)
            train(model, optimizer, BATCHES[:1], half_loss)
            assert (flat(model) - mixed).norm() < 0.1 * (sent - mixed).norm()


def test_a_model_that_began_as_a_copy_is_left_alone(tmp_path):
    model, baseline, untouched = (seeded_mlp() for _ in range(3))
    steps = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, baseline, untouched)]
    train(untouched, steps[2], BATCHES)
    with peerward.join(model, lone_site(tmp_path, defence="mean"), keep=steps[:2]) as peer:
        train(model, steps[0], BATCHES), train(baseline, steps[1], BATCHES)
        deliver(peer, flat(model) + 1)
        peer.sync()
    assert torch.equal(flat(baseline), flat(untouched))


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = seeded_mlp()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return self.student(x)

    def follow(self):
        for teacher, student in zip(
            self.teacher.parameters(), self.student.parameters(), strict=True
        ):
            teacher.data.lerp_(student.data, 0.3)


def channels_last():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten()
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


SCRIPTS = {
    "teacher": (Distilled, lambda model: torch.optim.Adam(model.student.parameters(), 0.01)),
    "fused": (channels_last, lambda model: torch.optim.Adam(model.parameters(), 0.01, fused=True)),
    "masters": (seeded_mlp, lambda model: Masters(model.parameters())),
}


def script(name, out, rounds, spoils=(), **keys):
    model = SCRIPTS[name][0]()
    optimizer = SCRIPTS[name][1](model)
    with peerward.join(model, alone(out, **keys), keep=optimizer) as peer:
        for number in range(peer.rounds_done, rounds):
            train(model, optimizer, WITH_NAN if number in spoils else BATCHES)
            getattr(model, "follow", lambda: None)()
            peer.sync()
    return model.state_dict()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_resumed_script_ends_as_an_unbroken_one_and_stays_so(tmp_path, name):
    whole = script(name, tmp_path / "whole", 4)
    for rounds in (2, 4, 4):
        resumed = script(name, tmp_path / "broken", rounds)
    assert same(resumed, whole)
    assert same(load_file(tmp_path / "broken/nodes/0/model.safetensors"), whole)


@pytest.mark.parametrize(
    ("name", "at"), [("fused", 0), ("fused", 2), ("teacher", 2), ("masters", 1)]
)
def test_a_round_that_ends_in_nan_leaves_no_trace(tmp_path, name, at):
    assert same(script(name, tmp_path / "a", 5, spoils=[at]), script(name, tmp_path / "b", 4))
    assert len(log(tmp_path / "a", 0, "warning")) == 1


def test_with_nothing_to_go_back_to_it_stops_with_the_last_good_round(tmp_path):
    with pytest.raises(RunError, match=r"keep\[0\] holds too"):
        script("fused", tmp_path / "a", 5, spoils=[2], checkpoints=False)
    saved = load_file(tmp_path / "a/nodes/0/model.safetensors")
    assert same(saved, script("fused", tmp_path / "b", 2)) and not log(tmp_path / "a", 0, "done")


def test_an_optimiser_that_is_not_kept_cannot_spoil_every_later_round(tmp_path):
    model = seeded_mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with (
        pytest.raises(RunError, match="Adam holds NaN"),
        peerward.join(model, alone(tmp_path)) as peer,
    ):
        for batches in (BATCHES, WITH_NAN, BATCHES):
            train(model, optimizer, batches)
            peer.sync()
    assert peer.rounds_done == 2 and flat(model).isfinite().all()


def test_an_experiments_kept_optimiser_goes_back_too(tmp_path, own_task, no_reports):
    calls = []

    def loss(model, batch):
        calls.extend([None] * model.training)
        return cross_entropy(model, batch) * (torch.nan if len(calls) == 15 else 1)

    task = own_task(lambda: peerward.Task(mlp, (X, Y), (X, Y), loss, keep_optimizer=True))
    peerward.run(tiny(task=task, training={"rounds": 5, "lr": 0.02}), tmp_path)
    assert sum(len(log(tmp_path, node, "warning")) for node in range(4)) == 1


CHANGES = {
    "3.weight was absent": lambda model: model.append(nn.Linear(3, 3)),
    r"2.weight was float32\[3, 16\]": lambda model: model.__setitem__(2, nn.Linear(16, 4)),
    r"0.weight was .* and is now absent": lambda model: model.__setitem__(0, nn.Identity()),
    "is now float64": lambda model: model.double(),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_model_that_changes_after_join_is_named_and_its_last_round_kept(tmp_path, cli, message):
    model = seeded_mlp()
    with (
        pytest.raises(InputError, match=message),
        peerward.join(model, alone(tmp_path / "run")) as peer,
    ):
        train(model, torch.optim.SGD(model.parameters(), 0.1), BATCHES)
        peer.sync()
        synced = copy.deepcopy(model.state_dict())
        CHANGES[message](model)
        peer.sync()
    assert cli("export", tmp_path / "run", "--out", tmp_path / "shipped")[0] == 0
    assert same(load_file(tmp_path / "shipped/model.safetensors"), synced)
