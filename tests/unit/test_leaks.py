"""No column gives a table's label away unnoticed, and no person is on both sides of its split."""

import csv
import datetime
import json
import math
import random
import shutil

import pytest
import torch
from support import TESTS, tiny
from table_data import save

import peerward
from peerward import InputError
from peerward.lab.experiment import load
from peerward.lab.reading import data_lines
from peerward.lab.setup import load_workload

IDENTIFIERS = {
    "prefixed": lambda n, rng: f"P{n:03}",
    "running": lambda n, rng: n + 1,
    "from 1001": lambda n, rng: 1001 + n,
    "padded": lambda n, rng: f"{n:06}",
    "sparse": lambda n, rng: rng.randrange(100_000, 999_999),
    "long": lambda n, rng: rng.randrange(10**8, 10**9),
    "in groups": lambda n, rng: (
        f"{rng.randrange(100, 999)}-{n % 89 + 10}-{rng.randrange(3000, 9999)}"
    ),
    "hashed": lambda n, rng: f"{rng.getrandbits(64):016x}",
    "word": lambda n, rng: "".join(rng.choices("aeioubdgklmnrst", k=7)),
}
DATES = ["serial", "%Y-%m-%d", "%d/%m/%Y", "%Y%m%d", "%d%m%Y", "%d-%b-%Y", "%d%b%Y", "%b %d, %Y"]
DATES += ["%d.%m.%y %H:%M", "%A, %B %d, %Y", "%d %B %Y", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%y", "epoch"]


def spelt(days, form):
    day = datetime.datetime(2023, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(days)
    if form in ("serial", "epoch"):
        return 44_927 + days if form == "serial" else int(day.timestamp())
    return day.strftime(form)


def workload(tmp_path, rows, **keys):
    task = {"name": "table", "data": str(save(tmp_path / "t.csv", rows))}
    return load_workload(load({"task": task | keys}))


def inputs_of(loaded):
    return [column["name"] for column in loaded.description["preprocessing"]["columns"]]


def people(rng, count, identifier, header, is_sorted, form):
    """Each has a label by chance, some facts of their own, and a few visits. A file that is sorted
    by its label has its numbers and its dates in that order too."""
    labels = [rng.choice(["ill", "well"]) for _ in range(count)]
    rows = []
    for n, label in enumerate(sorted(labels) if is_sorted else labels):
        own = {
            header: identifier(n, rng),
            "age": rng.randrange(20, 90),
            "height": rng.gauss(170, 9),
        }
        own |= {f"gene {at}": rng.choice("acgt") for at in range(6)}
        for _ in range(rng.choice([1, 3, 6])):
            visit = {"seen": spelt(n // 2 + rng.randrange(3), form), "pulse": rng.gauss(70, 9)}
            rows.append({"line": len(rows)} | own | visit | {"label": label})
    return rows if is_sorted else rng.sample(rows, len(rows))


@pytest.mark.parametrize("seed", range(14))
def test_no_score_on_noise_beats_chance(tmp_path, seed, no_reports):
    rng, identifier = random.Random(seed), list(IDENTIFIERS.values())[seed % len(IDENTIFIERS)]
    header = rng.choice(["patient_id", "Subject", "MRN", "key", "ref", "x7"])
    rows = people(rng, 150, identifier, header, seed % 4 == 1, DATES[seed])
    task = {"name": "table", "data": str(save(tmp_path / "t.csv", rows))}
    training = {"rounds": 2, "epochs": 10, "lr": 0.01}
    settings = tiny(task=task, graph={"name": "ring", "nodes": 2}, training=training)
    scores = peerward.run(settings | {"checkpoints": False}, tmp_path / "out", quiet=True)
    # About 30 people are held out. Their visits are no further draws, and count unequally.
    independent = 30 * (10 / 3) ** 2 / (46 / 3)
    assert scores["metrics"]["balanced_accuracy"] < 50 + 3 * 50 / math.sqrt(independent)
    described = json.loads((tmp_path / "out/nodes/0/model.json").read_text())
    used = {column["name"] for column in described["preprocessing"]["columns"]}
    assert {"age", "height", "pulse"} <= used and not {"line", "seen"} & used


def test_that_noise_is_learnt_by_heart_where_people_are_not_kept_apart(tmp_path, no_reports):
    rows = people(random.Random(0), 150, IDENTIFIERS["prefixed"], "key", False, DATES[1])
    task = {"name": "table", "data": str(save(tmp_path / "t.csv", rows)), "group": False}
    settings = tiny(task=task, graph={"name": "ring", "nodes": 2})
    scores = peerward.run(
        settings | {"training": {"rounds": 2, "epochs": 10, "lr": 0.01}}, tmp_path / "o"
    )
    assert scores["metrics"]["balanced_accuracy"] > 82


@pytest.mark.parametrize("kind", IDENTIFIERS)
@pytest.mark.parametrize("header", ["patient_id", "q"])
def test_a_person_is_on_one_side_and_is_no_input(tmp_path, kind, header):
    rng = random.Random(1)
    owners = [(IDENTIFIERS[kind](n, rng), rng.choice("ab")) for n in range(60)]
    rows = [{header: who, "x": rng.random(), "label": y} for who, y in owners for _ in range(4)]
    rng.shuffle(rows)
    loaded = workload(tmp_path, rows)
    assert inputs_of(loaded) == ["x"] and f"one {header!r} stay together" in "".join(loaded.notes)
    (scale,) = loaded.description["preprocessing"]["columns"]
    values = torch.tensor([(row["x"] - scale["mean"]) / scale["std"] for row in rows])
    train, test = (
        {rows[(values - x).abs().argmin()][header] for x in data.inputs.flatten()}
        for data in (loaded.train, loaded.test)
    )
    assert (len(train), len(test), train & test) == (48, 12, set())


def test_real_measurements_and_categories_stay_inputs(tmp_path):
    rng, rows = random.Random(2), []
    for _ in range(600):
        age, code = rng.randrange(18, 90), f"{rng.choice('CEIJK')}{rng.randrange(10, 18)}"
        row = {"age": age, "income": rng.randrange(15_000, 90_000), "diagnosis": code}
        row |= {"year": rng.randrange(1990, 2024), "subject": rng.choice(["art", "law", "maths"])}
        row |= {
            "ward_id": rng.randrange(6),
            "up_to_date": rng.choice(["yes", "no"]),
            "pt": rng.random(),
        }
        rows.append(row | {"hour": f"{rng.randrange(24):02}", "label": age > 60 or code < "E"})
    loaded = workload(tmp_path, sorted(rows, key=lambda row: row["age"]))
    assert sorted(inputs_of(loaded)) == sorted(list(rows[0])[:-1])
    assert "stay together" not in "".join(loaded.notes)


def test_a_long_number_of_one_width_is_an_identifier_and_an_amount_is_not(tmp_path):
    rng = random.Random(5)
    rows = [
        {"card": rng.randrange(10**11, 10**12), "price": rng.randrange(1000, 9999) * 1000}
        | {"people": rng.randrange(10**6, 10**8), "label": n % 2}
        | {"Order No.": rng.randrange(10**4, 10**5), "cell number": rng.randrange(10**3, 10**5)}
        | {"account number": 7 + 131 * (n % 11)}
        for n in range(200)
    ]
    loaded = workload(tmp_path, rows)
    assert inputs_of(loaded) == ["cell number", "people", "price"]
    assert "one 'account number' stay together" in "".join(loaded.notes)


def test_an_amount_that_is_mostly_zero_is_not_taken_for_people(tmp_path):
    """As the capital gains of the census table, where each amount goes with one label."""
    rng = random.Random(4)
    amounts = [(rng.randrange(100, 20_000), rng.randrange(2)) for _ in range(80)]
    drawn = [rng.choice(amounts) if n % 10 == 0 else (0, rng.randrange(2)) for n in range(4000)]
    loaded = workload(tmp_path, [{"gain": x, "x": rng.random(), "label": y} for x, y in drawn])
    assert inputs_of(loaded) == ["gain", "x"] and "stay together" not in "".join(loaded.notes)


def test_a_setting_beats_each_guess(tmp_path):
    rows = [
        {"dose": n, "patient_id": n // 4, "home": n % 10, "day": 45_000 + n % 50, "label": n % 2}
        for n in range(200)
    ]
    assert inputs_of(workload(tmp_path, rows)) == ["home"]
    loaded = workload(
        tmp_path, rows, numbers=["dose", "day"], categories=["patient_id"], group="home"
    )
    assert inputs_of(loaded) == ["day", "dose", "patient_id"] and len(loaded.test) == 40
    assert "one 'home' stay together" in "".join(loaded.notes)
    with pytest.raises(InputError, match="no column 'house'"):
        workload(tmp_path, rows, group="house")


@pytest.mark.parametrize("form", DATES)
def test_dates_are_left_out_under_any_name(tmp_path, form):
    rng = random.Random(3)
    rows = [
        {"w": spelt(rng.randrange(90), form), "x": rng.random(), "label": n % 2} for n in range(400)
    ]
    assert "Left out, as it holds dates: w." in workload(tmp_path, rows).notes


@pytest.mark.parametrize("positives", [2, 4, 7])
def test_a_rare_class_is_on_both_sides(tmp_path, positives):
    for shift in range(8):
        rows = [{"x": n / 7 % 1, "label": int(shift <= n < shift + positives)} for n in range(200)]
        loaded = workload(tmp_path, rows)
        assert (loaded.test.labels.sum(), loaded.train.labels.sum()) == (1, positives - 1)


def test_a_score_that_cannot_be_measured_is_absent(tmp_path, no_reports):
    rows = [{"x": n / 7 % 1, "label": int(n == 5)} for n in range(60)]
    assert "no test sample has the class 1" in "".join(data_lines(workload(tmp_path, rows)))
    task = {"name": "table", "data": str(tmp_path / "t.csv")}
    metrics = peerward.run(tiny(task=task), tmp_path / "out")["metrics"]
    assert metrics["balanced_accuracy"] is None and metrics["auc"] is None


@pytest.mark.parametrize(
    "leak",
    [
        lambda y, rng: "dead" if y else rng.choice(["home", "ward"]),
        lambda y, rng: rng.gauss(20 * y, 1),
        lambda y, rng: rng.randrange(30) if y else None,
    ],
)
def test_a_column_that_gives_the_label_is_pointed_out(tmp_path, leak):
    rng = random.Random(4)
    labels = [int(rng.random() < 0.3) for _ in range(300)]
    rows = [{"after": leak(y, rng), "risk": rng.gauss(1.5 * y, 1), "label": y} for y in labels]
    warnings = [note for note in workload(tmp_path, rows).notes if "warning" in note]
    assert len(warnings) == 1 and "'after' alone all but gives the label" in warnings[0]


def test_a_given_test_set_that_shares_people_is_pointed_out(tmp_path):
    rows = [{"patient id": n % 40, "x": n / 7 % 1, "label": n % 2} for n in range(120)]
    save(tmp_path / "d/train.csv", rows[:100]), save(tmp_path / "d/test.csv", rows[100:])
    loaded = load_workload(load({"task": {"name": "table", "data": str(tmp_path / "d")}}))
    assert "20 of 20 test rows have a 'patient id'" in "".join(loaded.notes)


def test_every_columns_fate_is_shown(tmp_path):
    rng = random.Random(5)
    rows = [
        {f"gene{at}": rng.random() for at in range(30)} | {"": n, "note": n % 3, "label": n % 2}
        for n in range(40)
    ]
    said = " ".join(workload(tmp_path, rows, ignore=["note"]).notes)
    assert all(f"gene{at}" in said for at in range(30))
    assert "task.ignore lists it: note" in said and "no name: column 30" in said


def test_in_private_a_person_is_placed_by_their_own_hash(tmp_path, cli):
    rows = [{"patient_id": n // 3, "x": n / 7, "label": n // 3 % 2} for n in range(300)]
    schema = {"label": {"name": "label", "kind": "category", "categories": ["0", "1"]}}
    schema["columns"] = [{"name": "x", "kind": "number", "deviation": 10}]
    (tmp_path / "s.json").write_text(json.dumps(schema))

    def held_out(rows):
        task = {"name": "table", "data": str(save(tmp_path / "t.csv", rows)), "classes": 2}
        settings = {"task": task | {"schema_file": str(tmp_path / "s.json")}}
        loaded = load_workload(load(settings | {"privacy": {"epsilon": 8}}))
        return {round(70 * float(x)) for x in loaded.test.inputs}

    whole = held_out(rows)
    assert len(whole) == 3 * len({n // 3 for n in whole}) > 30
    assert held_out(rows[40:]) == {n for n in whole if n >= 40}


def test_texts_of_one_person_stay_together(tmp_path, bert):
    with (tmp_path / "t.csv").open("w") as file:
        rows = [["plum " * (1 + n % 20), n % 20, "ab"[n % 2]] for n in range(100)]
        csv.writer(file).writerows([["text", "Patient ID", "label"], *rows])
    loaded = load_workload(
        load({"task": bert | {"data": str(tmp_path / "t.csv"), "max_tokens": 40}})
    )
    train, test = (set((d.inputs >= 0).sum(1).tolist()) for d in (loaded.train, loaded.test))
    assert (len(train), len(test), train & test) == (16, 4, set())


def test_a_stored_run_keeps_its_split_and_its_columns(tmp_path, no_reports):
    """a238d5c took the identifier for an input, and 0117 for 117."""
    out = shutil.copytree(TESTS / "stored/a238d5c/visits", tmp_path / "visits") / "run"
    before = json.loads((out / "data.json").read_text())
    columns = json.loads((out / "nodes/0/model.json").read_text())["preprocessing"]["columns"]
    for rounds in (2, 3):
        peerward.run(out / "config.yaml", out, overrides={"training.rounds": rounds}, resume=True)
        now = json.loads((out / "data.json").read_text())
        assert now["samples"] == before["samples"] and now["lines"][0] == before["lines"][0]
        stored = json.loads((out / "nodes/0/model.json").read_text())
        assert stored["preprocessing"]["columns"] == columns
    assert "'patient_id' as an input" in "".join(now["lines"])
    assert "patient_id" not in inputs_of(load_workload(load(out / "config.yaml")))


def test_memory_is_in_proportion_to_the_file(tmp_path):
    rng = random.Random(6)
    rows = [
        {f"c{at}": f"{rng.choice('ab')}{rng.randrange(25)}" for at in range(40)} | {"label": n % 2}
        for n in range(1500)
    ]
    loaded = workload(tmp_path, rows)
    assert loaded.train.inputs.nbytes < 3 * (tmp_path / "t.csv").stat().st_size
    inputs = loaded.task.prepare(loaded.train.inputs[:5])
    assert inputs.shape == (5, 2000) and torch.equal(inputs.sum(1), torch.full((5,), 40.0))
