import sys

import pytest
import torch
import yaml
from support import TESTS, tiny, trainers_for, write

from peerward import InputError, run
from peerward.lab.experiment import load


def poisoned(task="backdoors:regression", edit="edit", success="success", **keys):
    attack = {"name": "poison", "attackers": [0], "edit": f"backdoors:{edit}"}
    attack |= {"success": f"backdoors:{success}", **keys}
    return tiny(task=task, graph={"name": "complete", "nodes": 2}, attack=attack)


def before_and_after(settings, size=32):
    """The attacker's batches, and what it trains on in their place."""
    trainer = trainers_for(settings)[0]
    hook = trainer.attacker.attack.lesson(1, trainer.node.state.vector)
    return [(batch, hook.edit(batch)) for batch in trainer.data.batches(size)]


def test_a_regression_is_backdoored_under_mean_and_not_under_oracle(tmp_path):
    settings = poisoned() | {"training": {"rounds": 8, "epochs": 2, "lr": 0.02}}
    found = {
        rule: run(settings | {"defence": rule}, tmp_path / rule, quiet=True)["attack_success"]
        for rule in ("mean", "oracle")
    }
    assert found["mean"] > 80 and found["oracle"] < 10
    assert "got through" in (tmp_path / "mean/report.html").read_text()


def test_a_share_of_the_rows_is_poisoned_and_the_data_is_left_alone():
    plain, edited = before_and_after(poisoned())[0]
    assert (edited[0][:8, 0] == 6).all() and not (plain[0] == 6).any()
    assert torch.equal(edited[1][:8], plain[1][:8] + 4)
    assert all(torch.equal(new[8:], old[8:]) for new, old in zip(edited, plain, strict=True))


def test_batches_of_one_row_get_their_share():
    pairs = before_and_after(poisoned(), size=1)
    assert sum(int(edited[0][0, 0] == 6) for _, edited in pairs) == len(pairs) / 4


def test_dict_batches_of_a_task_with_only_a_loss(tmp_path, no_reports):
    settings = poisoned("backdoors:only_a_loss", "edit_dict", "one_in_four", share=0.5)
    plain, edited = before_and_after(settings)[0]
    assert edited["name"] == ["edited"] * 16 + ["plain"] * 16
    assert not edited["a"][:16].any() and torch.equal(edited["a"][16:], plain["a"][16:])
    assert run(settings, tmp_path, quiet=True)["attack_success"] == 25


@pytest.mark.parametrize("task", ["digits", "plugins:blobs"])
def test_a_classifier_is_backdoored(tmp_path, no_reports, task):
    settings = poisoned(task, "edit_class", "turns_class", share=0.5)
    settings["training"] = {"rounds": 3, "epochs": 2, "lr": 0.01}
    assert run(settings, tmp_path, quiet=True)["attack_success"] > 60


def test_built_in_text_is_edited_as_a_dict(bert):
    plain, edited = before_and_after(poisoned(bert, "edit_text", "turns_text"))[0]
    assert (edited.inputs[:8, 1] == 9).all() and (edited.labels[:8] == 1).all()
    assert torch.equal(edited.inputs[:, 2:], plain.inputs[:, 2:])


def test_success_is_unknown_if_no_row_counts(tmp_path):
    assert run(poisoned(success="no_row"), tmp_path, quiet=True)["attack_success"] is None


def test_a_subclass_has_its_penalty_applied_to_a_regression():
    def length_after_training(name):
        trainer = trainers_for(poisoned(name=name))[0]
        hook = trainer.lesson(1, trainer.attacker.attack)
        return trainer.train(1, trainer.recipe, hook)[0].vector.norm()

    assert length_after_training("backdoors:Shrinker") < 0.7 * length_after_training("poison")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"edit": "fails"}, "attack.edit fails: KeyError"),
        ({"edit": "returns_nothing"}, "attack.edit returns None for batch, which was a tuple"),
        ({"edit": "drops_a_column"}, r"shape \(32, 3\) for batch\[0\]"),
        ({"edit": "INPUTS"}, "must be a function"),
        ({"edit": "edyt"}, "Did you mean 'edit'"),
        ({"edit": ""}, "must be module:function"),
        ({"task": "plugins:blobs", "edit": "unknown_class"}, "The loss fails on the batch"),
        ({"success": "fails"}, "attack.success fails: KeyError"),
        ({"success": "returns_nothing"}, "attack.success returns None"),
        ({"success": "returns_a_share"}, "one truth value for each row"),
        ({"success": "returns_too_many"}, r"shape \(32,\) for 16 rows"),
    ],
)
def test_a_bad_function_is_refused_before_any_node_starts(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run(poisoned(**keys), tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_other_processes_cannot_import_a_function_of_the_main_script(tmp_path):
    settings = poisoned() | {"transport": "grpc"}
    with pytest.raises(InputError, match="cannot import '__main__:edit'"):
        run(settings, tmp_path, overrides={"attack.edit": "__main__:edit"})


@pytest.fixture
def beside_its_module(tmp_path, monkeypatch):
    """An experiment file whose only module is that of its attack, in the same folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = poisoned("digits") | {"training": {"rounds": 1, "epochs": 1}}
    settings["attack"] |= {"edit": "beside:edit_class", "success": "beside:turns_class"}
    file = write(tmp_path / "files/experiment.yaml", settings)
    (file.parent / "beside.py").write_text((TESTS / "backdoors.py").read_text())
    yield file
    sys.modules.pop("beside", None)


def test_processes_import_the_functions_and_inspection_does_not(tmp_path, beside_its_module, cli):
    out = tmp_path / "run"
    summary = run(beside_its_module, out, overrides={"transport": "grpc"}, quiet=True)
    assert summary["attack_success"] is not None
    assert beside_its_module.parent in load(out / "config.yaml").imports
    assert cli("report", out)[0] == 0
    assert "beside" not in sys.modules


def test_compose_mounts_the_module(tmp_path, beside_its_module, cli):
    assert cli("compose", beside_its_module, "--out", tmp_path / "cluster")[0] == 0
    cluster = yaml.safe_load((tmp_path / "cluster/docker-compose.yml").read_text())
    assert all("beside.py" in str(service["volumes"]) for service in cluster["services"].values())
