"""Sites that differ in speed, size and training, and that end with one model."""

import pytest
from forks import command
from scripts import Script, sites
from support import log, summary_of, write


def largest_gap(scripts):
    first, *rest = (script.weights for script in scripts)
    return max(float((first[name] - other[name]).abs().max()) for other in rest for name in first)


def others(node, count=3):
    return [n for n in range(count) if n != node]


def test_nodes_with_their_own_training_mix_close_and_go_on_with_more_rounds(tmp_path):
    own = [{"epochs": 1, "batch_size": 16}, {"epochs": 2, "optimizer": "sgd"}]
    for site, training in zip(sites(2), own, strict=True):
        keys = {"task": "plugins:blobs", "training": {"rounds": 3, "lr": 0.02, **training}}
        write(tmp_path / f"{site['id']}/node.yaml", site | keys | {"closing_rounds": 2})

    for rounds, flags in ((3, []), (5, ["--resume", "--set", "training.rounds=5"])):
        arguments = ["node", "node.yaml", *flags]
        nodes = [Script(tmp_path / str(node), command, arguments=arguments) for node in range(2)]
        for node, script in enumerate(nodes):
            assert script.status() == 0 and "One model" in script.text, script.text
            out = tmp_path / f"{node}/run"
            assert [len(e.data["neighbours"]) for e in log(out, node, "round")] == [1] * rounds
            (own,) = summary_of(out)["nodes"]
            assert own["accuracy"] > 85 and own["distance"] < 1e-3


@pytest.mark.parametrize("closing_rounds", [0, 12])
def test_closing_rounds_bring_scripts_on_a_path_to_one_model(consortium, closing_rounds):
    group = consortium(3)
    for node, knows in enumerate([[1], [0, 2], [1]]):
        group.start(node, knows, {"rounds": 3}, defence="ward", closing_rounds=closing_rounds)
    assert all(script.result()["accuracy"] > 80 for script in group.scripts.values())
    assert (largest_gap(group.scripts.values()) < 1e-4) == bool(closing_rounds)


@pytest.mark.parametrize("wire", ["exact", "compact"])
def test_a_quorum_goes_on_without_a_slow_site_and_still_uses_its_states(consortium, wire):
    group = consortium(3)
    keys = {"network": {"quorum": 0.5, "grace": 0.02, "wire": wire, "slow_sites": [2]}}
    keys["closing_rounds"] = 20
    for node, pause in enumerate([0.05, 0.05, 0.7]):
        group.start(node, others(node), {"rounds": 60, "pause": pause}, **keys)
    assert all(script.result()["accuracy"] > 85 for script in group.scripts.values())
    slow, used = group.heard(2), sum(2 in heard for heard in group.heard(0))
    assert len(group.heard(0)) > 3 * len(slow) and used >= max(3, len(slow) - 3)
    assert "(truncated)" not in group.scripts[2].text
    assert all(slow[:-1]) and largest_gap(group.scripts.values()) == 0


@pytest.mark.parametrize("source", ["roster", "file"])
def test_weights_come_from_the_roster_or_the_own_file(consortium, source):
    group, sizes = consortium(2), {0: 100, 1: 300}
    if source == "roster":
        entries = {n: {"address": group.addresses[n], "weight": size} for n, size in sizes.items()}
        group.sign([], to=[0], members=entries)
    group.start(0, [1], {"rounds": 2}, **{"weights": sizes} if source == "file" else {})
    group.start(1, [0], {"rounds": 2}, weights={0: 1, 1: 1e6})
    group.scripts[0].result()
    assert [e.data["neighbours"]["1"]["weight"] for e in group.events(0, "round")] == [0.75] * 2
