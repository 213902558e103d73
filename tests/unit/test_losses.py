"""Which losses make a model a classifier, and what `ward` then says that it checks."""

import pytest
import torch
from lone_sites import cross_entropy, deliver, flat, lone_site, train
from support import tiny
from torch import nn
from torch.nn import functional
from user_models import X, Y, mlp

import peerward

TIMES = torch.exp(-X[:, 0]) * torch.rand(len(X), generator=torch.Generator().manual_seed(0))
EVENTS = (torch.arange(len(X)) % 3 > 0).float()
EVENTS[:60] = 0
PATIENTS = list(zip(X.split(30), EVENTS.split(30), TIMES.split(30), strict=True))
# Whichever of these is read first has no event.
MOSTLY_WITHOUT = [(x, event * (at == 5), time) for at, (x, event, time) in enumerate(PATIENTS)]


def cox(model, batch, total=torch.sum, empty=None):
    inputs, events, times = batch
    if empty is not None and not events.any():
        return torch.tensor(empty)
    order = times.argsort(descending=True)
    risk = model(inputs[order])[:, 0]
    return -total((risk - risk.logcumsumexp(0))[events[order] > 0])


SURVIVAL = {
    "sum": cox,
    "mean, which is NaN without an event": lambda model, batch: cox(model, batch, torch.mean),
    "a constant without an event": lambda model, batch: cox(model, batch, empty=0.0),
    "exponential": lambda m, b: (b[2] * m(b[0])[:, 0].exp() - b[1] * m(b[0])[:, 0]).mean(),
}


@pytest.mark.parametrize("batches", [PATIENTS, MOSTLY_WITHOUT], ids=["usual", "few events"])
@pytest.mark.parametrize("name", SURVIVAL)
def test_a_survival_model_joins_and_is_tested_by_its_own_loss(tmp_path, capsys, name, batches):
    torch.manual_seed(0)
    model, loss = nn.Linear(8, 1), SURVIVAL[name]
    with peerward.join(model, lone_site(tmp_path, 2), audit=batches, loss=loss) as peer:
        useful = [batch for batch in batches if batch[1].any()]
        train(model, torch.optim.Adam(model.parameters(), 0.02), useful * 3, loss)
        trained = flat(model)
        deliver(peer, trained, 1), deliver(peer, -20 * trained, 2)
        verdicts = peer.sync()
    assert [verdict.refused for verdict in verdicts.values()] == [False, True]
    assert "harm" in verdicts[1].scores and torch.equal(flat(model), trained)
    assert "clipping, and the detectors harm." in capsys.readouterr().err


def test_a_survival_task_trains_and_reports_no_accuracy(own_task, tmp_path, no_reports):
    data, loss = (X, EVENTS, TIMES), SURVIVAL["a constant without an event"]
    task = own_task(lambda: peerward.Task(lambda: nn.Linear(8, 1), data, data, loss))
    summary = peerward.run(
        tiny(task=task, defence="ward", training={"rounds": 2, "batch_size": 2}), tmp_path
    )
    assert summary["accuracy"] is None and list(summary["metrics"]) == ["loss"]


def focal(model, batch):
    losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def contrastive(model, batch):
    distances = torch.cdist(*[model(batch[0])] * 2)
    return (distances * (2 * (batch[1][:, None] == batch[1]) - 1)).mean()


def of_outputs(criterion, outputs=3, last=nn.Identity, **options):
    def loss(model, batch):
        labels = batch[1] if outputs > 1 else (batch[1] > 0).float()[:, None]
        return criterion(model(batch[0]), labels, **options)

    return nn.Sequential(mlp(outputs), last()), loss


CLASSIFIERS = {
    "focal": (mlp(), focal),
    "smoothed": of_outputs(functional.cross_entropy, label_smoothing=0.2),
    "class weights": of_outputs(functional.cross_entropy, weight=torch.tensor([1.0, 9, 3])),
    "sample weights": (
        mlp(),
        lambda m, b: (b[2] * functional.cross_entropy(m(b[0]), b[1], reduction="none")).mean(),
    ),
    "summed": of_outputs(functional.cross_entropy, reduction="sum"),
    "hinge": of_outputs(functional.multi_margin_loss),
    "softmax": of_outputs(lambda p, y: functional.nll_loss(p.log(), y), last=lambda: nn.Softmax(1)),
    "one logit": of_outputs(
        functional.binary_cross_entropy_with_logits, 1, pos_weight=torch.tensor(4)
    ),
    "sigmoid": of_outputs(functional.binary_cross_entropy, 1, nn.Sigmoid),
}
OTHERS = {"contrastive": (mlp(), contrastive), "squared error": of_outputs(functional.mse_loss, 1)}


def is_classifier(out, model, loss, **arguments):
    labels = Y if model(X).shape[1] > 1 else Y.clamp(max=1)
    with peerward.join(
        model, lone_site(out), audit=[(X, labels, TIMES)], loss=loss, **arguments
    ) as peer:
        return not isinstance(peer.node.context.data, list)


@pytest.mark.parametrize("name", CLASSIFIERS | OTHERS)
def test_a_classifier_is_inferred_only_where_its_loss_rewards_the_right_class(tmp_path, name):
    assert is_classifier(tmp_path, *(CLASSIFIERS | OTHERS)[name]) == (name in CLASSIFIERS)


def test_the_user_can_say_yes_or_no(tmp_path):
    assert not is_classifier(tmp_path, mlp(), cross_entropy, logits=False)
    assert is_classifier(tmp_path, mlp(), contrastive, logits=lambda model, batch: model(batch[0]))


def test_an_audit_of_a_table_of_few_classes_names_only_what_ran():
    reference = mlp()
    train(reference, torch.optim.Adam(reference.parameters(), 0.05), [(X, Y)] * 20)
    result = peerward.audit(reference, reference, [(X, Y)])
    assert result.checks.startswith("harm only") and "triggers" not in result.scores


def test_an_audit_that_ends_at_harm_does_not_claim_a_search():
    rows, labels = torch.eye(10).repeat(6, 1), torch.arange(10).repeat(6)
    reference, suspect = nn.Linear(10, 10, bias=False), nn.Linear(10, 10, bias=False)
    reference.weight.data, suspect.weight.data = 5 * torch.eye(10), -5 * torch.eye(10)
    assert peerward.audit(reference, reference, [(rows, labels)]).checks == "harm and triggers"
    result = peerward.audit(suspect, reference, [(rows, labels)])
    assert (
        result.finding and result.checks.startswith("harm only") and "triggers" not in result.scores
    )


@pytest.mark.parametrize("name", ["fltrust", "cos-l2", "centered-clipping", "balance"])
def test_a_rule_that_measures_against_the_own_row_refuses_one_that_is_nan(name):
    rows = torch.ones(5, 3).index_fill(0, torch.tensor([2]), torch.nan)
    with pytest.raises(peerward.InputError, match="Row 2 holds NaN"):
        peerward.aggregate(name, rows, own=2)
    with pytest.warns(UserWarning, match="Left out row 2"):
        assert peerward.aggregate(name, rows).isfinite().all()
