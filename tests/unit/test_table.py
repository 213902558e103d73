"""The task `table`, from a spreadsheet's file to sites that share one encoding."""

import json
import re

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from sklearn.datasets import load_breast_cancer, load_diabetes
from support import tiny, write
from table_data import from_sklearn, loans, over_four_sites, pooled, save

import peerward
from peerward import InputError
from peerward.data.tables.numbers import Spellings
from peerward.data.tables.schema import read_schema
from peerward.data.tables.table import text_cells
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload

LOANS = loans(120)
FOUR = {"graph": {"name": "complete", "nodes": 4}, "defence": "ward", "training": {}}


def task(data, **keys):
    return {"name": "table", "data": str(data), "label_column": "late"} | keys


def workload(data, **keys):
    return load_workload(load({"task": task(data, **keys)}))


def test_every_format_gives_the_same_inputs(tmp_path):
    parquet.write_table(pa.Table.from_pylist(LOANS), tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, LOANS)))
    turned = [{k.upper(): row[k] for k in reversed(row)} for row in LOANS]
    save(tmp_path / "t.csv", LOANS), save(tmp_path / "de.csv", turned, german=True)
    first, *rest = map(workload, sorted(tmp_path.iterdir()))
    assert first.task.prepare(first.train.inputs).shape == (96, 8 + 1 + 5 + 4)
    assert "Left out, as it is an identifier: CUSTOMER ID." in first.notes
    for other in rest:
        assert torch.equal(*(each.task.prepare(each.train.inputs) for each in (first, other)))
        assert torch.equal(other.train.labels, first.train.labels)


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5), st.integers(0, 4))
def test_numbers_as_spreadsheets_show_them(cents, style):
    values = [each / 100 for each in cents]
    forms = [
        "{:,.2f}".format,
        lambda v: f"{v:,.2f} €".translate(str.maketrans(",.-", ".,−")),
        lambda v: f"{v:,.2f}".translate(str.maketrans(",.", "\u202f,")),
        lambda v: f"(${-v:,.2f})" if v < 0 else f"${v:,.2f}",
        lambda v: f"{100 * v:.1f}%",
    ]
    spellings = Spellings(text_cells("", list(map(forms[style], values))))
    assert spellings.values(spellings.mark) == pytest.approx(values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Age": "4O"}, r"line 122, 'Age': '4O' is not a number.*task\.missing"),
        ({"Late": "n/a"}, "line 122 has no label"),
        ({"Customer ID": "Total"}, "line 122 begins with 'Total'"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        workload(save(tmp_path / "t.csv", [*LOANS, LOANS[0] | change]))


def test_what_is_in_doubt_needs_a_setting(tmp_path):
    file = save(
        tmp_path / "t.csv", [{"x": f"{1 + n % 9},{n:03}", "late": n % 30} for n in range(90)]
    )
    with pytest.raises(InputError, match=r"task\.kind"):
        workload(file)
    with pytest.raises(InputError, match=r"task\.decimal"):
        workload(file, kind="regression")
    loaded = [workload(file, kind="classification", decimal=mark) for mark in ("comma", "point")]
    means = [each.description["preprocessing"]["columns"][0]["mean"] for each in loaded]
    assert means[1] == pytest.approx(1000 * means[0])


@pytest.mark.parametrize("name", ["cancer", "diabetes", "loans"])
def test_four_sites_learn_as_much_as_their_pooled_rows(tmp_path, name, no_reports):
    rows = {
        "cancer": lambda: from_sklearn(load_breast_cancer()),
        "diabetes": lambda: from_sklearn(load_diabetes(scaled=False)),
        "loans": lambda: over_four_sites(loans(1200)),
    }[name]()
    label = "late" if name == "loans" else "target"
    settings = tiny(task=task(save(tmp_path / "t.csv", rows, True), label_column=label), **FOUR)
    settings |= {"defence": "mean", "checkpoints": False, "evaluate": {"every": 100}}
    settings |= {"partition": {"name": "column", "column": "site"}} if name == "loans" else {}
    together, apart = pooled(settings), peerward.run(settings, tmp_path / "out")["metrics"]
    if name == "diabetes":
        assert apart["rmse"] < 1.05 * together["rmse"] < 70
    else:
        assert apart["auc"] > together["auc"] - 2 > 90


def summaries(cli, folder, parts):
    for site, rows in enumerate(parts):
        settings = {"id": site, "task": task(save(folder / f"{site}.csv", rows, site % 2))}
        file = write(folder / f"{site}.yaml", settings)
        assert cli("columns", file, "--out", folder / f"site-{site}.json")[0] == 0
    return cli("schema", *sorted(folder.glob("site-*.json")), "--out", folder / "schema.json")


def test_merged_summaries_are_the_schema_of_the_pooled_rows(tmp_path, cli):
    mainland = [row for row in LOANS if row["Region"] != "Islands"]
    islands = [row | {"Income": None} for row in LOANS if row["Region"] == "Islands"]
    assert summaries(cli, tmp_path, [mainland, islands])[0] == 0
    assert summaries(cli, tmp_path / "all", [mainland + islands])[0] == 0
    merged, whole = (read_schema(each / "schema.json") for each in (tmp_path, tmp_path / "all"))
    for a, b in zip(merged.columns, whole.columns, strict=True):
        assert (a.name, a.categories, a.empty) == (b.name, b.categories, b.empty)
        assert (a.mean, a.deviation) == pytest.approx((b.mean, b.deviation))
    sites = [workload(tmp_path / f"{n}.csv", schema_file=tmp_path / "schema.json") for n in (0, 1)]
    assert sites[0].agreement == sites[1].agreement and sites[0].task.shape == (18,)
    assert workload(tmp_path / "0.csv").agreement != sites[0].agreement


@pytest.mark.parametrize(
    ("change", "at_merge", "at_site"),
    [
        (
            lambda row: row | {"Shoe": 4},
            "'Shoe' is in .*site-1.json and not in",
            "has the column 'Shoe'",
        ),
        (lambda row: row | {"Age": "old"}, "numbers in .*0.json and categories in", "'Age': 'old'"),
        (lambda row: row | {"Plan": "gold"}, "Categories", r"line \d+: 'Plan' is 'gold'"),
        (lambda row: row | {"Late": "maybe"}, "Categories", "unknown label 'maybe'"),
        (lambda row: {k: row[k] for k in row if k != "Age"}, "'Age' is in", "no column 'Age'"),
    ],
)
def test_a_site_that_disagrees_is_told_where(tmp_path, cli, change, at_merge, at_site):
    assert re.search(
        at_merge, "".join(summaries(cli, tmp_path, [LOANS, [*map(change, LOANS)]])[1:])
    )
    summaries(cli, tmp_path / "one", [LOANS])
    with pytest.raises(InputError, match=at_site):
        workload(tmp_path / "1.csv", schema_file=tmp_path / "one/schema.json")


def test_another_unit_is_pointed_out(tmp_path, cli):
    in_months = [row | {"Age": 12 * row["Age"]} for row in LOANS]
    status, text, _ = summaries(cli, tmp_path, [LOANS, LOANS, in_months])
    assert status == 0 and text.count("warning") == 1 and "site-2.json" in text


def test_a_site_and_a_private_run_need_the_schema(tmp_path, cli):
    own = task(save(tmp_path / "t.csv", LOANS), classes=["no", "yes"])
    site = {"id": 0, "listen": "127.0.0.1:1", "neighbours": {1: "inbound"}, "out": "run"}
    file = write(tmp_path / "site.yaml", site | {"task": own})
    assert "task.schema_file" in cli("plan", file, "--data")[2]
    with pytest.raises(InputError, match=r"task\.schema_file"):
        peerward.run(tiny(task=own, privacy={"epsilon": 8}), tmp_path / "out")


@pytest.mark.parametrize("label", ["late", "age"])
def test_an_export_encodes_a_row_as_the_docs_say(tmp_path, cli, label, no_reports):
    file = save(tmp_path / "t.csv", LOANS)
    peerward.run(tiny(task=task(file, label_column=label)), tmp_path / "out")
    loaded = workload(file, label_column=label)
    file.unlink()
    assert cli("export", tmp_path / "out", "--out", tmp_path / "shipped")[0] == 0
    steps = json.loads((tmp_path / "shipped/model.json").read_text())["preprocessing"]

    def encode(row):
        for column in steps["columns"]:
            cell = row[column["name"]]
            if "categories" in column:
                yield from (str(cell).casefold() == each for each in column["categories"])
                continue
            scaled = 0 if cell is None else (cell - column["mean"]) / column["std"]
            yield max(-steps["clip"], min(steps["clip"], scaled))
            yield from [cell is None] * column["marks_empty"]

    inputs = torch.tensor([list(encode(row)) for row in LOANS], dtype=torch.float32)
    batch = next(loaded.train.batches(8))
    trained_on = loaded.task.prepare(batch.inputs) if label == "late" else batch[0]
    assert torch.cdist(trained_on, inputs, p=1).amin(1).max() < 1e-4
    outputs = torch.export.load(tmp_path / "shipped/model.pt2").module()(inputs)
    assert outputs.shape == (120, 2) if label == "late" else 40 < outputs.mean() < 50


def test_a_backdoor_in_named_columns_passes_the_mean_and_ward_learns_what_a_site_lacks(
    tmp_path, no_reports
):
    values = {"Score 4": -3, "score 6": 3, "Score 7": 3}
    settings = tiny(task=task(save(tmp_path / "t.csv", over_four_sites(loans(1200, 5)))), **FOUR)
    settings |= {"attack": {"name": "columns", "attackers": [3], "target": 1, "values": values}}
    settings |= {"partition": {"name": "column", "column": "site"}, "evaluate": {"every": 100}}
    ward, mean, oracle = (
        peerward.run(settings | {"defence": rule, "checkpoints": False}, tmp_path / rule)
        for rule in ("ward", "mean", "oracle")
    )
    assert mean["attack_success"] - 50 > oracle["attack_success"]
    assert ward["metrics"]["auc"] > mean["metrics"]["auc"] - 1
