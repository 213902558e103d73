"""Sites that run together: one run at a time, attendance, one stop and one model."""

import json
import signal
import socket
import sys
import time

import pytest
import torch
from plugins import points
from scripts import Script, ranks, same, sites
from studies import make_card, sign
from study_scripts import (
    cut_off_at_goodbye,
    equivocator,
    interrupted,
    never_syncs,
    own_buffer,
    site_script,
    trainer_script,
    two_folds,
)
from support import PEERWARD, free_ports, log, tiny, until, write

STOP = {"score": "accuracy", "mode": "max", "patience": 2}
PEAK = [10, 20, 30, 25, 24]


def start(folder, site, part, work=site_script, **more):
    return Script(folder / str(part), work, site=site, part=part, **more)


def floats(script):
    return {name: each for name, each in script.weights.items() if each.is_floating_point()}


def test_six_sites_stop_together_with_one_model_beside_a_liar_and_a_restart(cli, tmp_path):
    cards = [make_card(cli, tmp_path, f"Site{n}") for n in range(6)]
    assert sign(cli, tmp_path, cards, degree=4, early_stopping=STOP)[0] == 0
    files = [str(card.with_name("study.json")) for card in cards]

    def honest(n, **more):
        scores = [each + n for each in PEAK]
        return start(tmp_path, files[n], n, rounds=60, scores=scores, pauses=[0.2], **more)

    scripts = [*map(honest, range(4)), honest(4, killed_after=2)]
    liar = start(tmp_path, files[5], 5, equivocator)
    assert scripts[4].status() == -signal.SIGKILL
    until(lambda: log(tmp_path / "Site0/site-run", 0, "missing"))
    scripts[4] = honest(4)
    results = [each.result() for each in scripts]
    liar.wait()
    assert len({each["round"] for each in results}) == 1 and results[0]["round"] < 20
    assert all(same(floats(each), floats(scripts[0])) for each in scripts)
    stops = [log(tmp_path / f"Site{n}/site-run", n, "early-stop")[0] for n in range(5)]
    assert {(each.best, each.score) for each in stops} == {(3, stops[0].score)}
    assert 30 <= stops[0].score <= 34
    # Site 3 is no neighbour of site 0.
    assert results[0]["scores"]["3"] == {"accuracy": 27} and results[0]["names"]["3"] == "Site3"


def test_a_lone_site_goes_back_to_its_best_round_also_when_it_is_run_again(tmp_path):
    site = {"id": 0, "defence": "alone", "out": "run", "early_stopping": STOP}
    first = start(tmp_path, site, 0, rounds=30, scores=PEAK, local="1.*")
    result, weights = first.result(), first.weights
    assert result["round"] == 7 and result["final"] == result["kept"]["3"]
    assert int(weights["1.num_batches_tracked"]) == 3 * 3
    again = start(tmp_path, site, 0, rounds=30, scores=PEAK, local="1.*")
    assert again.result()["round"] == 7 and same(again.weights, weights)


def test_a_score_that_is_reported_after_closing_is_the_sites_last(cli, tmp_path):
    site = write(tmp_path / "site.yaml", {"id": 0, "defence": "alone", "out": "run"})
    start(tmp_path, str(site), 0, scores=[10], last_score=77).result()
    (own,) = json.loads(cli("status", site, "--json")[1])["sites"]
    assert own["scores"] == {"accuracy": 77} and own["state"] == "finished"


def test_ranks_share_scores_and_stop_together(tmp_path):
    site = {"out": str(tmp_path / "run"), "defence": "mean", "early_stopping": STOP}
    keys = {"site": site, "rounds": 30, "scores": PEAK}
    scripts = [
        Script(tmp_path / str(n), site_script, each, part=n, **keys)
        for n, each in enumerate(ranks(3))
    ]
    results = [each.result() for each in scripts]
    assert {each["round"] for each in results} == {8}
    assert results[0]["scores"].keys() == {"0", "1", "2"}


def test_the_trainer_stops_with_the_others_and_logs_their_scores(tmp_path, bert):
    stop = {"score": "eval_loss", "mode": "min", "patience": 2}
    both = sites(2, defence="mean", early_stopping=stop, closing_rounds=5)
    scripts = [start(tmp_path, site, n, trainer_script, bert=bert) for n, site in enumerate(both)]
    results = [each.result() for each in scripts]
    assert results[0]["epochs"] == results[1]["epochs"] < 30
    assert {"peerward/node_1/scores/loss", "peerward/node_1/refused"} <= set(results[0]["keys"])
    assert same(scripts[0].weights, scripts[1].weights)


def test_sites_that_end_apart_all_fail_and_say_who_holds_which(tmp_path):
    keys = sites(3, defence="mean", closing_rounds=2)
    scripts = [start(tmp_path, site, n, rounds=9 if n else 2) for n, site in enumerate(keys)]
    errors = [each.error() for each in scripts]
    assert all("did not end with one model" in error for error in errors)
    assert "is held by node 1, 2" in errors[1] and "is held by node 0" in errors[1]


def test_a_blocked_site_is_named_and_told_and_the_rest_succeed(tmp_path):
    keys = sites(3, closing_rounds=30, defence={"block": [2]})
    keys[2]["defence"] = "mean"
    scripts = [start(tmp_path, site, n, pauses=[0.2]) for n, site in enumerate(keys)]
    assert all(each.result() for each in scripts[:2]) and scripts[2].wait()
    assert same(floats(scripts[0]), floats(scripts[1])) and "One model" in scripts[0].text
    assert "has had a state blocked by node 0" in scripts[2].text


def test_local_tensors_stay_at_home_and_survive_a_restart(tmp_path):
    keys, local = sites(2, closing_rounds=5), ["1.*", "3.*"]

    def run(folder, killed_after):
        both = [
            start(folder, keys[0], 0, local=local, killed_after=killed_after),
            start(folder, keys[1], 1, local=local, classes=5),
        ]
        if killed_after:
            both[0].wait()
            both[0] = start(folder, keys[0], 0, local=local)
        assert all(each.result() for each in both)
        return [each.weights for each in both]

    ours, theirs = run(tmp_path / "whole", 0)
    assert torch.equal(ours["0.weight"], theirs["0.weight"]) and len(theirs["3.bias"]) == 5
    assert not torch.equal(ours["1.running_mean"], theirs["1.running_mean"])
    assert same(run(tmp_path / "killed", 3)[0], ours)
    # The statistics are those of the final weights, on the site's own rows.
    inputs = points(96, seed=0)[0] @ ours["0.weight"].T + ours["0.bias"]
    torch.testing.assert_close(ours["1.running_mean"], inputs.mean(0))


def test_two_unnamed_runs_in_a_row_do_not_mix(tmp_path):
    keys = sites(2, defence="mean")
    scripts = [start(tmp_path, site, n, two_folds, linger=3 * n) for n, site in enumerate(keys)]
    for fold in (fold for each in scripts for fold in each.result()["folds"]):
        assert [each["weights"] for each in fold["seen"]] == [0.5] * 6


def test_a_site_of_another_run_is_refused_by_name_and_the_run_goes_on(tmp_path):
    keys = sites(3, defence="mean", run="a", network={"startup": 4, "patience": 2})
    keys[2]["run"] = "b"
    scripts = [start(tmp_path, site, n) for n, site in enumerate(keys)]
    assert "stops unfinished" in scripts[2].error() and scripts[0].result()
    assert "node 2 is in the run 'b', and node 0 in the run 'a'" in scripts[0].text


def test_a_long_first_round_is_not_thrown_away(tmp_path):
    # The slow site may wake as the others begin a round, so the deadline must outlast one.
    keys = sites(3, defence="mean", network={"deadline": 3})
    scripts = [
        start(tmp_path, site, n, rounds=12, pauses=[0, 1]) for n, site in enumerate(keys[:2])
    ]
    slow = start(tmp_path, keys[2], 2, rounds=12, pauses=[8, 0])
    assert slow.result()["seen"][0]["weights"] == pytest.approx(2 / 3)
    assert log(tmp_path / "2/run", 2, "catch-up")
    assert all(each.result() for each in scripts)


def test_a_site_pauses_for_a_neighbour_that_is_down_and_not_for_one_that_has_finished(tmp_path):
    keys = sites(2, defence="mean", network={"patience": 1})
    steady = start(tmp_path, keys[0], 0, rounds=9)
    start(tmp_path, keys[1], 1, killed_after=2).wait()
    until(lambda: "is paused and waiting for node 1" in steady.text)
    back = start(tmp_path, keys[1], 1)
    assert [each["weights"] for each in steady.result()["seen"]] == [0.5] * 6 + [0] * 3
    assert "without node 1 (finished)" in steady.text and back.result()
    assert "refused" not in steady.text + back.text and "(down)" not in steady.text


def test_a_site_does_not_finish_beside_a_script_that_never_syncs(tmp_path):
    keys = sites(2, defence="mean", network={"startup": 5, "patience": 1})
    steady, idle = start(tmp_path, keys[0], 0), start(tmp_path, keys[1], 1, never_syncs)
    assert "It has waited for node 1" in steady.error() and idle.wait()
    assert not log(tmp_path / "0/run", 0, "done")


def test_a_goodbye_that_is_cut_off_does_not_fail_a_finished_site(tmp_path):
    keys = sites(2, defence="mean")
    scripts = start(tmp_path, keys[0], 0, cut_off_at_goodbye), start(tmp_path, keys[1], 1, linger=2)
    assert all(each.result() for each in scripts)


def test_a_buffer_that_each_site_keeps_is_no_distance_between_them(tmp_path):
    keys = sites(2, defence="mean", closing_rounds=2)
    scripts = [start(tmp_path, site, n, own_buffer) for n, site in enumerate(keys)]
    assert all(each.result() and "One model" in each.text for each in scripts)
    assert log(tmp_path / "0/run", 0, "closing")[-1].distances == {1: 0}
    assert [float(each.weights["class_weight"][1]) for each in scripts] == [1, 5]


def test_a_newcomer_joins_the_neighbours_that_are_up(tmp_path):
    keys = sites(4, defence="mean", network={"patience": 2})
    for site in keys[:2]:
        site["neighbours"].pop(3)
        site["network"] = {"patience": 2, "startup": 3}
    keys[2]["neighbours"].pop(1)
    keys[1]["neighbours"].pop(2)
    running = [start(tmp_path, keys[n], n, rounds=60, pauses=[0.2]) for n in (0, 1)]
    until(
        lambda: (
            (tmp_path / "0/run/nodes/0/events.jsonl").exists()
            and len(log(tmp_path / "0/run", 0, "round")) > 4
        )
    )
    late = start(tmp_path, keys[2], 2, rounds=30)
    assert any(each["weights"] for each in late.result()["seen"])
    assert all(each.result() for each in running)


def test_ctrl_c_beside_a_stuck_neighbour_takes_seconds(tmp_path):
    keys = sites(2, defence="mean", network={"deadline": 1})
    scripts = [
        Script(tmp_path / str(n), interrupted, site=site, stuck=n) for n, site in enumerate(keys)
    ]
    try:
        # Waiting for the state to go out would take `patience` and a minute more.
        assert scripts[0].result()["seconds"] < 20
    finally:
        scripts[1].process.kill()


def node_files(folder, count, **keys):
    task = {key: tiny()[key] for key in ("task", "defence", "training", "device", "threads")}
    return [
        write(folder / str(site["id"]) / "site.yaml", task | site | keys) for site in sites(count)
    ]


def test_a_node_without_attendance_stops_unfinished_and_may_resume_with_other_settings(
    spawn, tmp_path
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    files = node_files(tmp_path, 2, trackers="tensorboard", local=["0.bias"], closing_rounds=3)
    lone = spawn(*PEERWARD, "node", files[0], "--set", "network.startup=1")
    assert lone.wait(60) == 75 and "It has waited for node 1" in lone.text
    changes = ["--set", "training.lr=0.01", "--set", "defence=median"]
    nodes = [spawn(*PEERWARD, "node", file, "--resume", *changes) for file in files]
    assert "training.lr changed from 0.02 to 0.01" in nodes[0].succeeds()
    assert "defence.name changed from mean to median" in nodes[0].text
    assert "One model" in nodes[1].succeeds()
    logged = EventAccumulator(str(tmp_path / "1/run/nodes/1/peerward")).Reload()
    assert {each.step for each in logged.Scalars("peerward/accuracy")} == {1, 2, 3}
    assert "peerward/node_0/refused" in logged.Tags()["scalars"]
    again = spawn(
        *PEERWARD,
        "node",
        files[0],
        "--resume",
        "--set",
        "training.lr=0.5",
        "--set",
        "defence=median",
    )
    assert again.wait(60) == 2


def test_early_stopping_by_a_score_that_the_task_lacks_is_refused(spawn, tmp_path):
    stop = {"score": "auc", "mode": "max", "patience": 2}
    file, _ = node_files(tmp_path, 2, task="user_models:regression", early_stopping=stop)
    node = spawn(*PEERWARD, "node", file)
    assert node.wait(60) == 2 and "'auc'" in node.text and "rmse" in node.text


def test_a_private_site_shares_no_score_unless_it_says_so(spawn, tmp_path):
    files = node_files(tmp_path, 3, task="digits", privacy={"epsilon": 8, "delta": 1e-5})
    more = [[], ["--set", "share_scores=true"], []]
    for node in [
        spawn(*PEERWARD, "node", file, *each) for file, each in zip(files, more, strict=True)
    ]:
        node.succeeds()
    seen = json.loads(spawn(*PEERWARD, "status", files[0], "--json").succeeds())["sites"]
    assert [bool(site["scores"]) for site in seen] == [True, True, False]
    assert 0 < seen[2]["epsilon"] <= 8


def test_probes_of_the_port_are_no_trouble(consortium):
    group = consortium(2)
    scripts = [group.start(node, [1 - node]) for node in (0, 1)]
    until(lambda: (group.folder / "0/run/nodes/0/events.jsonl").exists() and group.heard(0))
    host, port = group.addresses[0].split(":")
    socket.create_connection((host, int(port))).close()
    time.sleep(7)
    group.stop()
    assert scripts[0].result() and "refused" not in scripts[0].text


@pytest.mark.slow
def test_alone_runs_a_script_without_its_neighbours(spawn, tmp_path):
    own, other = (f"127.0.0.1:{port}" for port in free_ports(2))
    file = write(tmp_path / "site.yaml", {"id": 0, "listen": own, "neighbours": {1: other}})
    code = "import study_scripts; study_scripts.site_script('site.yaml', scores=[50])"
    spawn(*PEERWARD, "alone", file, "--", sys.executable, "-c", code, cwd=tmp_path).succeeds()
    assert len(log(tmp_path / "site-run-alone", 0, "score")) == 6
    assert not (tmp_path / "site-run").exists()
