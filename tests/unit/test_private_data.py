"""Under `privacy`, no row of a site's files decides how another is used."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scripts import sites
from support import tiny, trainers_for, write
from table_data import loans, save

from peerward import InputError
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload

PRIVATE = {"privacy": {"epsilon": 8}, "graph": {"name": "ring", "nodes": 2}}


def pictures(folder, without=None, deep=False):
    rng = np.random.default_rng(0)
    for at in range(200):
        (home := folder / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(250, size=(4, 4), dtype=np.uint16 if deep else np.uint8)
        at == without or Image.fromarray(pixels).save(home / f"{at}.png")
    return {"name": "images", "data": str(folder), "size": 4, "classes": ["a", "b"]}


@pytest.fixture
def tasks(tmp_path, cli, bert):
    def table(folder, without=None):
        rows = [row for at, row in enumerate(loans(200)) if at != without]
        task = {"name": "table", "data": str(save(folder / "t.csv", rows)), "label_column": "late"}
        if without is None:
            cli("columns", write(folder / "e.yaml", {"task": task}), "--out", tmp_path / "s.json")
        return task | {"schema_file": str(tmp_path / "s.json"), "classes": ["no", "yes"]}

    def texts(folder, without=None):
        """Most of its rows are there several times."""
        lines = Path(bert["data"]).read_text().splitlines()[:201]
        folder.mkdir()
        (folder / "t.csv").write_text(
            "\n".join(x for at, x in enumerate(lines, -1) if at != without)
        )
        return bert | {"data": str(folder / "t.csv"), "classes": ["fruit", "sea", "tool"]}

    return {"pictures": pictures, "table": table, "texts": texts}


def training_rows(task):
    train = load_workload(load(tiny(task=task, **PRIVATE))).train
    return Counter(zip(map(str, train.inputs.tolist()), train.labels.tolist(), strict=True))


@pytest.mark.parametrize("kind", ["pictures", "table", "texts"])
def test_removing_a_row_moves_no_other_between_training_and_test(tasks, tmp_path, kind):
    whole = training_rows(tasks[kind](tmp_path / "whole"))
    assert 140 < whole.total() < 180
    for row in (0, 77, 199):
        fewer = training_rows(tasks[kind](tmp_path / str(row), row))
        assert not fewer - whole and (whole - fewer).total() <= 1


def test_white_is_not_taken_from_the_pictures(tmp_path):
    task = pictures(tmp_path, deep=True)
    with pytest.raises(InputError, match=r"Set task\.white"):
        training_rows(task)
    assert training_rows(task | {"white": 4095})


def test_the_decimal_mark_is_not_taken_from_the_rows(tmp_path, cli):
    cells = ["1,5", *["1,234", "2,345"] * 20]
    (tmp_path / "t.csv").write_text(
        "\n".join(["dose;label", *(f"{x};{at % 2}" for at, x in enumerate(cells))])
    )
    task = {"name": "table", "data": str(tmp_path / "t.csv"), "classes": 2}
    cli("columns", write(tmp_path / "e.yaml", {"task": task}), "--out", tmp_path / "s.json")
    task["schema_file"] = str(tmp_path / "s.json")
    with pytest.raises(InputError, match=r"Set task\.decimal"):
        training_rows(task)
    assert training_rows(task | {"decimal": "comma"})


def test_train_size_is_refused_for_a_users_files_and_at_a_site(tmp_path, cli):
    with pytest.raises(InputError, match=r"task\.train_size"):
        trainers_for(tiny(task=pictures(tmp_path / "data") | {"train_size": 50}, **PRIVATE))
    site = sites(2, task={"name": "digits", "train_size": 50}, privacy={"epsilon": 8})[0]
    assert "task.train_size" in cli("plan", write(tmp_path / "site.yaml", site), "--data")[2]


def test_a_copy_of_the_private_files_is_refused_for_audits(tmp_path):
    privacy = {"epsilon": 8, "audit_data": pictures(tmp_path / "copy")["data"]}
    settings = tiny(
        task=pictures(tmp_path / "data"), defence="ward", **PRIVATE | {"privacy": privacy}
    )
    with pytest.raises(InputError, match=r"holds rows of task\.data"):
        trainers_for(settings)
