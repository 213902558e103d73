import json

import pytest
from support import run_benchmark

RULE = 'trimmed={"name": "trimmed-mean", "beta": 0.25}'


def benchmark(out, *arguments):
    return run_benchmark("ward", out, "--rounds", "2", *arguments)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("benchmark")
    return out, benchmark(out, "--only", "credit/skew/*", "--record", "--rules", RULE, "pooled")


def test_the_table_has_a_cell_for_each_rule_that_applies(first):
    out, done = first
    assert (out / "table.md").read_text() == done.stdout
    lines = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    head, _, attacked, clean = (dict(zip(lines[0], line, strict=True)) for line in lines)
    assert list(head) == ["Row", "`mean`", "`oracle`", "`trimmed`", "`pooled`"]
    assert (attacked["Row"], clean["Row"]) == ("credit/skew/attacked", "credit/skew/clean")
    utility, success = map(float, attacked["`mean`"].split(" / "))
    assert utility > 60 and success > float(attacked["`oracle`"].split(" / ")[1])
    assert attacked["`pooled`"] == clean["`oracle`"] == ""
    assert float(clean["`pooled`"]) > 80
    assert float(clean["`mean`"].partition("apart ")[2]) < 0.01
    assert "Worst loss of utility beside `mean`" in done.stdout
    stored = json.loads((out / "cells/credit/skew/attacked/mean-1.json").read_text())["result"]
    assert (stored["honest_states"], stored["hostile_states"]) == ([0, 20], [0, 12])


def test_only_the_cells_that_are_asked_for_run_again(first):
    out, _ = first
    done = benchmark(out, "--only", "credit/skew/clean", "--rules", "mean", RULE, "--again", "mean")
    assert "[1/1] credit/skew/clean/mean-1" in done.stderr


def test_a_replay_gives_a_verdict_on_every_recorded_state(first):
    out, _ = first
    text = benchmark(out, "--only", "credit/skew/attacked", "--replay", "--rules", "mean").stdout
    assert "honest states refused: 0 of 20\nhostile states refused: 0 of 12" in text


def test_an_ablation_replays_without_its_detector(first):
    out, _ = first
    rule = "ablated=ward.ablations:WithoutWeights"
    text = benchmark(out, "--only", "credit/skew/attacked", "--replay", "--rules", rule).stdout
    assert "harm=" in text and "weights=" not in text
