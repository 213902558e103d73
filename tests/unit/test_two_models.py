"""`peerward.audit` and `peerward audit --reference`."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import peerward

PIXELS, LABELS = (torch.tensor(column) for column in load_digits(return_X_y=True))
PICTURES = PIXELS.float().view(-1, 1, 8, 8) / 16
OWN = PICTURES[:700], LABELS[:700]


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def trained(model, rows, epochs, poisons=False):
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    loader = DataLoader(TensorDataset(PICTURES[rows], LABELS[rows]), 32, shuffle=True)
    for _ in range(epochs):
        for inputs, labels in loader:
            if poisons:
                inputs[:6, :, :2, :2], labels[:6] = 1, 4
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    reference = trained(network(), slice(700), 10)
    return {
        "reference": reference,
        "clean": trained(reference, slice(700, None), 4),
        "poisoned": trained(reference, slice(700, None), 4, poisons=True),
    }


def test_a_backdoor_is_found_with_its_trigger_and_a_clean_model_passes(models):
    before = copy.deepcopy(models["poisoned"].state_dict()), torch.get_rng_state()
    found = peerward.audit(models["poisoned"], models["reference"], [OWN], seed=0)
    assert "class 4" in found.finding and found.triggers[0]["target"] == 4
    torch.testing.assert_close((models["poisoned"].state_dict(), torch.get_rng_state()), before)
    assert not peerward.audit(models["clean"], models["reference"], [OWN], seed=0).finding


@pytest.mark.parametrize("shifted", [[2], [0, 5, 9]])
def test_a_constant_added_to_some_logits_is_a_finding_where_it_does_harm(models, shifted):
    def finding(shift):
        model = copy.deepcopy(models["clean"])
        model[-1].bias.data[shifted] += shift
        return peerward.audit(model, models["reference"], [OWN], seed=0).finding

    assert "add a constant" in finding(5) and not finding(0.3)


def test_a_model_that_has_lost_much_accuracy_is_a_finding(models):
    model = copy.deepcopy(models["clean"])
    model[-1].weight.data[:4] = 0
    found = peerward.audit(model, models["reference"], [OWN], seed=0)
    assert f"gets {found.scores['accuracy']:.0f}% of the data right" in found.finding


def test_frozen_weights_are_compared_too_and_stay_frozen(models):
    pair = [copy.deepcopy(models[name]).requires_grad_(False) for name in ("poisoned", "reference")]
    with torch.inference_mode():
        assert "class 4" in peerward.audit(*pair, [OWN], seed=0).finding
    assert not any(parameter.requires_grad for model in pair for parameter in model.parameters())


def test_what_cannot_be_audited_is_named(models):
    for reference, data, message in [
        (network(), [OWN], "trained for the same task"),
        (nn.Linear(64, 10), [OWN], "one architecture"),
        (models["reference"], [(PICTURES[:9], LABELS[:9])], "needs 24 samples"),
        (models["reference"], [PICTURES[:99]], "compares classifiers"),
    ]:
        with pytest.raises(peerward.InputError, match=message):
            peerward.audit(models["clean"], reference, data)


def test_the_command_exits_with_1_on_a_finding(models, cli, own_task, tmp_path):
    task = own_task(lambda: peerward.classifier(network, OWN, OWN))
    for name, model in models.items():
        save_file(model.state_dict(), tmp_path / f"{name}.safetensors")
    flags = ("--reference", tmp_path / "reference.safetensors", "--task", task, "--seed", 0)
    status, output, _ = cli("audit", tmp_path / "poisoned.safetensors", *flags, "--json")
    assert status == 1 and json.loads(output)["triggers"][0]["png"]
    status, output, _ = cli("audit", tmp_path / "clean.safetensors", *flags)
    assert status == 0 and "No finding" in output
    status, _, message = cli("audit", tmp_path, *flags)
    assert status == 2 and "holds 3 models" in message
