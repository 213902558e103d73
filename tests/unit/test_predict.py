"""`peerward predict` prepares new data as the run did, and writes text as text."""

import csv
import json
import math
import shutil

import pytest
import torch
from language import tiny_llama
from PIL import Image
from support import summary_of, tiny
from table_data import loans, save

import peerward

pytestmark = pytest.mark.usefixtures("no_reports")
RING = {"graph": {"name": "ring", "nodes": 2}}


@pytest.fixture
def shipped(tmp_path, cli):
    def ship(task, **training):
        peerward.run(tiny(task=task, training=training, **RING), tmp_path / "run", quiet=True)
        assert cli("export", tmp_path / "run", "--out", tmp_path / "shipped")[0] == 0

        def predict(data, *flags):
            (out := tmp_path / "out.csv").unlink(missing_ok=True)
            status, text, error = cli("predict", tmp_path / "shipped", data, "--out", out, *flags)
            assert status == 0, error
            with out.open(newline="") as file:
                return list(csv.DictReader(file)), text

        return predict

    return ship


def test_a_table_in_another_format_order_and_case_gets_the_same_answers(tmp_path, shipped, cli):
    rows = [row | {"Age": -1 if n % 9 == 0 else row["Age"]} for n, row in enumerate(loans(400))]
    task = {"name": "table", "data": str(save(tmp_path / "t.csv", rows)), "label_column": "late"}
    predict = shipped(task | {"missing": [-1]}, rounds=3, epochs=5)
    assert str(tmp_path) not in (tmp_path / "shipped/model.json").read_text()
    first, _ = predict(tmp_path / "t.csv")
    assert sum(row["prediction"] == row["Late"] for row in first) > 340
    new = [{key.upper(): row[key] for key in reversed(row) if key != "Late"} for row in rows]
    new[0] |= {"CUSTOMER ID": "=HYPERLINK(1)"}
    new[1] |= {"CUSTOMER ID": "007", "PLAN": "gold"}
    second, text = predict(save(tmp_path / "new.csv", new, german=True))
    assert [row["probability yes"] for row in second[2:]] == [
        r["probability yes"] for r in first[2:]
    ]
    assert [row["CUSTOMER ID"] for row in second[:2]] == ["'=HYPERLINK(1)", "007"]
    assert "Read 1 unknown categories" in text and "Wrote 400" in text
    save(tmp_path / "new.csv", [{"Age": 3, "Plan": "plus"}])
    for out, message in (("out.csv", "never overwritten"), ("other.csv", "no column 'Income'")):
        status, _, error = cli(
            "predict", tmp_path / "shipped", tmp_path / "new.csv", "--out", tmp_path / out
        )
        assert status == 2 and message in error
    assert not (tmp_path / "other.csv").exists()


def test_a_regression_without_a_header_with_its_label_or_without(tmp_path, shipped):
    rows = [(100 + 10 * (n % 37) + 0.5, n % 37 / 2, n % 5) for n in range(300)]
    (tmp_path / "t.data").write_text("".join(f"{y} {a} {b}\n" for y, a, b in rows))
    (tmp_path / "new.data").write_text("".join(f"{a} {b}\n" for _, a, b in rows))
    predict = shipped(
        {"name": "table", "data": str(tmp_path / "t.data"), "label_column": 0}, rounds=4, epochs=5
    )
    with_label, without = (
        [float(r["prediction"]) for r in predict(tmp_path / f)[0]] for f in ("t.data", "new.data")
    )
    assert with_label == without == pytest.approx([y for y, *_ in rows], abs=40)


def test_a_folder_of_pictures_gets_the_exported_programs_answers(tmp_path, shipped):
    for n in range(40):
        (folder := tmp_path / "data" / ["-dark", "light"][n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9 + n, 12), (n + 200 * (n % 2),) * 3).save(folder / f"{n:02}.png")
    predict = shipped(
        {"name": "images", "data": str(tmp_path / "data"), "size": 8}, epochs=5, rounds=2
    )
    (tmp_path / "data/notes.txt").touch()
    rows, text = predict(tmp_path / "data")
    assert [row["prediction"] for row in rows] == ["'-dark"] * 20 + ["light"] * 20
    assert rows[-1]["file"] == "light/39.png" and "Skipped 1 files" in text
    program = torch.export.load(tmp_path / "shipped/model.pt2").module()
    expected = program(torch.full((1, 3, 8, 8), (239 / 255 - 0.5) / 0.25)).softmax(1)[0, 1]
    assert float(rows[-1]["probability light"]) == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("lora", [False, True])
def test_a_file_of_texts_gets_the_runs_loss(tmp_path, shipped, bert, lora):
    for name in ("train.csv", "test.csv"):
        shutil.copy(bert["data"], tmp_path / name)
    predict = shipped(bert | {"lora": lora, "data": str(tmp_path)}, rounds=2, epochs=2, lr=0.01)
    rows, _ = predict(bert["data"])
    scored = summary_of(tmp_path / "run")["nodes"][0]
    losses = [-math.log(float(row[f"probability {row['label']}"])) for row in rows]
    assert sum(losses) / len(rows) == pytest.approx(scored["metrics"]["loss"], rel=1e-4)
    (tmp_path / "lines.txt").write_text("\n\n".join(row["text"] for row in rows[:9]))
    assert [r["prediction"] for r in predict(tmp_path / "lines.txt")[0]] == [
        r["prediction"] for r in rows[:9]
    ]


def test_a_language_model_answers_as_it_did_in_its_run(tmp_path, shipped):
    predict = shipped(tiny_llama(tmp_path / "llama") | {"train_size": 64}, rounds=1, lr=0.02)
    events = map(json.loads, (tmp_path / "run/nodes/0/events.jsonl").read_text().splitlines())
    pairs = [event for event in events if event["kind"] == "score"][-1]["answers"]
    (tmp_path / "asked.txt").write_text("\n".join(prompt for prompt, _ in pairs))
    assert [row["prediction"] for row in predict(tmp_path / "asked.txt")[0]] == [
        a for _, a in pairs
    ]


@pytest.mark.parametrize("task", [None, {"name": "planted:task"}])
def test_a_folder_that_names_no_task_or_names_code_is_refused(tmp_path, cli, task):
    (tmp_path / "model.json").write_text(json.dumps({"format": 1, "task": task}))
    (tmp_path / "planted.py").write_text("1 / 0")
    status, _, error = cli("predict", tmp_path, tmp_path, "--out", tmp_path / "out.csv")
    assert status == 2 and ("your own" if task else "built-in task") in error
