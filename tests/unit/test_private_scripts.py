"""Whatever a script trains privately, one row moves it no further than the ledger assumes."""

import copy
import json
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import transformers
from lone_sites import alone, cross_entropy, lone_site, train
from opacus import PrivacyEngine
from opacus.layers import DPLSTM
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DataLoader,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from user_models import Custom, mlp

import peerward
from peerward import InputError
from peerward.privacy import secure

ROWS, BATCH, TIME, MAX_NORM = 60, 20, 6, 0.5
# The noise is switched off, so the budget only has to be one that is quick to plan for.
PRIVACY = {"epsilon": 8, "max_norm": MAX_NORM}


def floats(*shape):
    return lambda rng: torch.randn(ROWS, *shape, generator=rng)


def ids(rng):
    return torch.randint(20, (ROWS, TIME), generator=rng)


def sequences(rng):
    return [torch.randn(2 + at % 5, 8, generator=rng) for at in range(ROWS)]


def padded(rows):
    return pad_sequence([x for x, _ in rows], batch_first=True), torch.stack([y for _, y in rows])


def counting(self, x):
    self.seen += (x[:, 0] > 0).sum() * self.training
    return self.net(x)


def renormalising(self, x):
    return self.net(functional.embedding(x, self.words.weight, max_norm=1.0).mean(1))


def distilbert():
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8, "num_labels": 3}
    config = transformers.DistilBertConfig(
        vocab_size=20, dropout=0, attention_dropout=0, seq_classif_dropout=0, **sizes
    )
    return transformers.DistilBertForSequenceClassification(config)


def frozen_positions():
    model = distilbert()
    model.distilbert.embeddings.position_embeddings.requires_grad_(False)
    return model


def of_logits(model, batch):
    return functional.cross_entropy(model(batch[0]).logits, batch[1])


def scaled_step(model, optimizer, loss):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss).backward()
    scaler.step(optimizer)


def plain_step(model, optimizer, loss):
    loss.backward()
    optimizer.step()


@dataclass
class Kind:
    """`refusal` is part of the message where it must be refused, and empty where it must work."""

    refusal: str = ""
    model: Any = mlp
    inputs: Any = lambda rng: floats(8)(rng)
    loss: Any = cross_entropy
    loader: Any = lambda data: DataLoader(data, BATCH, shuffle=True)
    step: Any = plain_step
    autocast: bool = False
    gives_loss: bool = True


def pooled(run, **layers):
    return lambda: Custom(run, net=mlp(), **{name: make() for name, make in layers.items()})


def weighted(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 5, 25]))


def cox(model, batch):
    risk = model(batch[0])[:, 0]
    return -((risk - risk.logcumsumexp(0)) * (batch[1] > 0)).mean()


def merged(self, x):
    return self.net(x.flatten(0, 1)).view(len(x), -1, 3).mean(1)


def time_first(self, x):
    return self.net(x.transpose(0, 1)).mean(0)


KINDS = {
    "a plain network": Kind(),
    "no loss given": Kind(gives_loss=False),
    "float64": Kind("", lambda: mlp().double(), lambda rng: floats(8)(rng).double()),
    "autocast": Kind(autocast=True),
    "convolutions": Kind(
        "",
        lambda: nn.Sequential(nn.Conv1d(TIME, 2, 5), nn.GroupNorm(1, 2), nn.Flatten(), mlp()),
        floats(TIME, 8),
    ),
    "embeddings": Kind(
        "", pooled(lambda m, x: m.net(m.words(x).mean(1)), words=lambda: nn.Embedding(20, 8)), ids
    ),
    "an unused layer": Kind("", pooled(lambda m, x: m.net(x), spare=lambda: nn.Linear(2, 2))),
    "a frozen scripted layer": Kind(
        "", lambda: nn.Sequential(torch.jit.script(nn.Linear(8, 8).requires_grad_(False)), mlp())
    ),
    "Opacus's LSTM": Kind(
        "",
        pooled(lambda m, x: m.net(m.rnn(x)[0][:, -1]), rnn=lambda: DPLSTM(8, 8, batch_first=True)),
        floats(TIME, 8),
    ),
    "DistilBERT with frozen positions": Kind("", frozen_positions, ids, of_logits),
    "workers": Kind(loader=lambda data: DataLoader(data, BATCH, num_workers=1)),
    "a subset's sampler": Kind(
        loader=lambda data: DataLoader(data, BATCH, sampler=SubsetRandomSampler(range(40)))
    ),
    "batch and time merged": Kind("Opacus would clip", pooled(merged), floats(TIME, 8)),
    "time first": Kind("Opacus would clip", pooled(time_first), floats(TIME, 8), gives_loss=False),
    "time first, as long as the trial's batch": Kind(
        "other rows", pooled(time_first), floats(7, 8)
    ),
    "a batch's mean": Kind(
        "other rows", pooled(lambda m, x: m.net(x - x.mean(0))), gives_loss=False
    ),
    "unmasked padding": Kind(
        "other rows",
        pooled(lambda m, x: m.net(x.mean(1))),
        sequences,
        loader=lambda data: DataLoader(data, BATCH, collate_fn=padded),
    ),
    "a summed loss": Kind("other rows", loss=lambda m, b: cross_entropy(m, b) * len(b[0])),
    "class weights": Kind("other rows", loss=weighted),
    "a Cox loss": Kind("other rows", loss=cox),
    "an integer buffer": Kind("changes seen", pooled(counting, seen=lambda: torch.tensor(0))),
    "max_norm": Kind(
        "max_norm", lambda: nn.Sequential(nn.EmbeddingBag(20, 8, max_norm=1), mlp()), ids
    ),
    "a renormalising function": Kind(
        "words.weight", pooled(renormalising, words=lambda: nn.Embedding(20, 8)), ids
    ),
    "bfloat16": Kind("bfloat16", lambda: mlp().bfloat16(), lambda rng: floats(8)(rng).bfloat16()),
    "a GradScaler": Kind("GradScaler", step=scaled_step),
    "an LSTM": Kind(
        "DPLSTM",
        pooled(lambda m, x: m.net(m.rnn(x)[0][:, -1]), rnn=lambda: nn.LSTM(8, 8)),
        floats(TIME, 8),
    ),
    "an encoder layer": Kind(
        "DPMultiheadAttention",
        pooled(
            lambda m, x: m.net(m.layer(x)[:, 0]), layer=lambda: nn.TransformerEncoderLayer(8, 1, 8)
        ),
        floats(TIME, 8),
    ),
    "an activation in place": Kind(
        "changed in place", lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), mlp())
    ),
    "a loss that fails": Kind("cannot be tried", loss=lambda model, batch: batch["x"]),
    "stock DistilBERT": Kind("position_embeddings", distilbert, ids, of_logits),
    "a weighted sampler": Kind(
        "WeightedRandomSampler",
        loader=lambda data: DataLoader(
            data, BATCH, sampler=WeightedRandomSampler([1] * ROWS, ROWS)
        ),
    ),
    "repeated rows": Kind(
        "several times", loader=lambda data: DataLoader(Subset(data, [0] * 9), 3)
    ),
}


def everything_sent(kind, seed, drawn, out, monkeypatch):
    """The model after one step without noise on the rows `drawn`, in units of the summed
    gradient."""
    monkeypatch.setattr(secure, "noised", lambda values, _: values)
    monkeypatch.setattr(secure, "poisson_sample", lambda *_: torch.tensor(drawn))
    rng = torch.Generator().manual_seed(seed)
    rows = list(zip(kind.inputs(rng), torch.randint(3, (ROWS,), generator=rng), strict=True))
    torch.manual_seed(seed)
    model = kind.model()
    first = copy.deepcopy(model.state_dict())
    try:
        with peerward.join(
            model, alone(out, privacy=PRIVACY), loss=kind.loss if kind.gives_loss else None
        ) as peer:
            optimizer = torch.optim.SGD(model.parameters(), BATCH)
            optimizer, loader = peer.make_private(optimizer, kind.loader(rows), 1)
            with torch.autocast("cpu") if kind.autocast else nullcontext():
                loss = kind.loss(model, next(iter(loader)))
            kind.step(model, optimizer, loss)
            peer.sync()
    except InputError:
        torch.testing.assert_close(model.state_dict(), first, atol=0, rtol=0)
        raise
    # A tensor with two names travels once.
    sent = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}
    return torch.cat([tensor.double().flatten() for tensor in sent.values()])


@pytest.mark.parametrize("name", KINDS)
def test_it_is_refused_or_one_row_moves_all_that_is_sent_by_at_most_the_norm(
    name, tmp_path, monkeypatch
):
    kind = KINDS[name]
    for seed in range(3):
        order = torch.randperm(40, generator=torch.Generator().manual_seed(seed)).tolist()
        batches = order[1 : BATCH + 1], order[: BATCH + 1]
        with pytest.raises(InputError, match=kind.refusal) if kind.refusal else nullcontext():
            without, with_it = (
                everything_sent(kind, seed, rows, tmp_path / f"{seed}-{len(rows)}", monkeypatch)
                for rows in batches
            )
            assert 0.1 * MAX_NORM < (with_it - without).norm() <= MAX_NORM * 1.0001


INPUTS, LABELS = floats(8)(torch.Generator().manual_seed(0)), torch.arange(ROWS) % 3
DATA = TensorDataset(INPUTS, LABELS)


@pytest.fixture
def private(tmp_path):
    """A private script after `make_private`: its peer, model, optimiser and loader."""
    peers = []

    def start(model=None, loader=None, site=None, **arguments):
        model, privacy = model or mlp(), PRIVACY | {"audit_is_public": True}
        peers.append(
            peerward.join(model, (site or alone(tmp_path)) | {"privacy": privacy}, **arguments)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return (
            peers[-1],
            model,
            *peers[-1].make_private(optimizer, loader or DataLoader(DATA, BATCH), 1),
        )

    yield start
    for peer in peers:
        peer.close(finished=False)


def test_rows_that_a_sampler_leaves_out_are_never_drawn(private):
    *_, loader = private(loader=DataLoader(DATA, 30, sampler=SubsetRandomSampler(range(30, 60))))
    ((inputs, _),) = loader
    assert torch.equal(inputs, INPUTS[30:])


@pytest.mark.parametrize(
    "audit",
    [DataLoader(DATA, BATCH), Subset(DATA, range(5, 35)), [(INPUTS[20:50].clone(), LABELS[20:50])]],
    ids=["the loader", "a subset", "a copy"],
)
def test_private_rows_are_refused_for_audits(private, tmp_path, audit):
    with pytest.raises(InputError, match="audit= holds rows of the loader"):
        private(site=lone_site(tmp_path), audit=audit, loss=cross_entropy)


def test_other_rows_of_the_same_data_set_serve_for_audits(private, tmp_path):
    loader, audit = DataLoader(Subset(DATA, range(30)), 10), Subset(DATA, range(30, 60))
    assert len(private(None, loader, lone_site(tmp_path), audit=audit, loss=cross_entropy)[-1]) == 3


def skips_a_step(model, optimizer, loader):
    for at, batch in enumerate(loader):
        cross_entropy(model, batch) if at == 1 else train(model, optimizer, [batch])


def steps_twice(model, optimizer, loader):
    train(model, optimizer, [next(iter(loader))] * 2)


def puts_time_first(model, optimizer, loader):
    loss = lambda model, batch: model(batch[0][None].expand(ROWS + 1, -1, -1)).mean()  # noqa: E731
    train(model, optimizer, loader, loss)


def edits_the_weights(model, optimizer, loader):
    cross_entropy(model, next(iter(loader))).backward()
    model[0].bias.data -= model[0].bias.grad
    optimizer.step()


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (skips_a_step, "taken no step for it"),
        (steps_twice, "a batch of its own"),
        (puts_time_first, "Opacus would clip"),
        (edits_the_weights, "0.bias has changed"),
        (lambda model, steps, loader: train(model, steps.original_optimizer, loader), "without it"),
    ],
)
def test_a_loop_that_leaves_the_accounting_is_stopped(private, loop, message):
    with pytest.raises(InputError, match=message):
        loop(*private()[1:])


def test_an_empty_batch_gets_its_noise_even_if_the_loop_passes_it_over(
    private, monkeypatch, tmp_path
):
    peer, model, optimizer, loader = private()
    draws = iter([[], [1, 2], []])
    monkeypatch.setattr(secure, "poisson_sample", lambda *_: torch.tensor(next(draws), dtype=int))
    train(model, optimizer, (batch for at, batch in enumerate(loader) if at))
    peer.sync()
    assert json.loads((tmp_path / "nodes/0/privacy.json").read_text())["entries"][0]["steps"] == 3
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_dropout_and_a_losss_own_noise_are_not_taken_for_mixing_rows(private):
    model = nn.Sequential(nn.Dropout(0.5), mlp())

    def noisy(model, batch):
        return cross_entropy(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    peer, _, optimizer, loader = private(model, loss=noisy)
    train(model, optimizer, loader, noisy)
    assert peer.sync() == {} and peer.rounds_done == 1


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
@pytest.mark.parametrize("privacy", [None, PRIVACY | {"audit_is_public": True}])
@pytest.mark.parametrize("wraps_first", [True, False])
def test_a_scripts_own_privacy_engine_is_named(tmp_path, wraps_first, privacy):
    model, loader = mlp(), DataLoader(DATA, BATCH)
    parts = {
        "module": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "data_loader": loader,
    }

    def wrap():
        return PrivacyEngine().make_private(**parts, noise_multiplier=1, max_grad_norm=1)

    wrapped, site = wrap() if wraps_first else (model,), lone_site(tmp_path, privacy=privacy)
    with (
        pytest.raises(InputError, match=r"PrivacyEngine.*make_private"),
        peerward.join(wrapped[0], site, audit=loader, loss=cross_entropy) as peer,
    ):
        train(*wrap())
        peer.sync()
