"""The commands with which docs/papers.md explains its differences from the papers."""

import json

import numpy as np
import pytest
from PIL import Image
from support import run_benchmark


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Ten classes, each of one colour under noise."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for label, colour in enumerate(rng.integers(0, 200, (10, 3))):
        for split, count in (("train", 40), ("test", 10)):
            (folder / split / str(label)).mkdir(parents=True)
            for at in range(count):
                pixels = (colour + rng.integers(0, 50, (32, 32, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(folder / split / str(label) / f"{at}.png")
    return folder


def benchmark(script, out, *arguments):
    run_benchmark(script, out, *arguments)
    (result,) = out.iterdir()
    return json.loads(result.read_text())


def test_the_authors_flame_keeps_no_neighbour_that_began_from_another_model(pictures, tmp_path):
    small = ["task.train_size=400", "graph.nodes=10", "training.rounds=2"]
    options = ["--data", pictures, "--draw", "0", *(f"--set={each}" for each in small)]
    attacked, spared = (
        benchmark("authors_baselines.py", tmp_path / str(start), "flame", *options, start)["nodes"]
        for start in ("--set=attack.start=1", "--set=attack.start=2")
    )
    assert len(attacked) == 7 and attacked == spared


def test_the_authors_multi_krum_runs_on_their_layout(pictures, tmp_path):
    options = [
        "--layout=topology",
        "--seed=2",
        "--set=task.train_size=400",
        "--set=training.rounds=1",
    ]
    found = benchmark("authors_baselines.py", tmp_path, "multi-krum", "--data", pictures, *options)
    assert set(range(20)) - set(map(int, found["nodes"])) == {1, 7, 13, 15, 17, 18}


def test_mab_runs_with_the_authors_random_defenders(pictures, tmp_path):
    layout = ["--graph=random-regular", "--layout=random", "--seed=1"]
    small = ["--set=task.train_size=400", "--set=training.rounds=1"]
    found = benchmark("authors_baselines.py", tmp_path, "mab", "--data", pictures, *layout, *small)
    defenders = {int(node) for node, each in found["nodes"].items() if each["role"] == "defender"}
    assert defenders == {0, 5, 12, 14}


def test_a_server_with_its_own_samples_withstands_the_authors_draws(pictures, tmp_path):
    scores = benchmark("authors_draws.py", tmp_path, "fltrust", "sign-flip", "--data", pictures)
    assert scores["senders of seed 42"] > 50 and scores["senders of seed 7"] > 50
