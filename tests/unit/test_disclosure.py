"""What leaves a site, or is run, without anybody having asked for it."""

import json
import random
import shutil
import sys
import urllib.request

import pytest
import torch
import yaml
from lone_sites import lone_site
from scripts import sites
from support import PEERWARD, free_ports, tiny, write
from table_data import loans, save

import peerward
from peerward.core import event_log, events

RNG = random.Random(0)
NAMES = [f"{first} {last}" for first in ("Ana", "Bo", "Émile") for last in ("Okafor", "Li", "Roy")]


def summary(cli, tmp_path, columns, *flags, **task):
    """Of a table of 240 rows. Each of `columns` is repeated to fill it."""
    columns = {"age": [RNG.gauss(50, 9) for _ in range(240)], "label": ["ill", "well"]} | columns
    lines = [",".join(str(each[at % len(each)]) for each in columns.values()) for at in range(240)]
    (tmp_path / "t.csv").write_text("\n".join([",".join(columns), *lines]), encoding="utf-8")
    file = write(tmp_path / "e.yaml", tiny(task={"name": "table", "data": "t.csv", **task}))
    status, text, error = cli("columns", file, "--out", tmp_path / "sent.json", *flags)
    assert status == 0, error
    return json.dumps(json.loads((tmp_path / "sent.json").read_text()), ensure_ascii=False), text


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("patient_name", [f"Person {n}" for n in range(60)]),
        ("x", [f"pseudonym{chr(97 + n)}" for n in range(24)]),
        ("who", NAMES),
        ("Attending Physician", ["okafor", "roy"]),
        ("LastName", ["Okafor", "Roy", "Liang"]),
        ("key", [f"PT-{n:04}" for n in range(8)]),
        ("reach", [f"user{n}@example.org" for n in range(8)]),
    ],
)
def test_a_column_that_may_name_people_is_sent_only_if_it_is_listed(cli, tmp_path, header, values):
    sent, said = summary(cli, tmp_path, {header: values})
    assert not any(value.casefold() in sent for value in values) and "Left out" in said
    sent, _ = summary(cli, tmp_path, {header: values}, "--min-rows", 1, categories=[header])
    assert all(value.casefold() in sent for value in values)


def test_ordinary_categories_are_sent_and_shown(cli, tmp_path):
    columns = {"drug_name": ["aspirin", "statin"], "region": ["North East", "South West"]}
    columns |= {"patient type": ["day", "ward"], "member": ["yes", "no"]}
    sent, said = summary(cli, tmp_path, columns)
    assert all(
        v.casefold() in sent and v.casefold() in said for each in columns.values() for v in each
    )


def test_a_rare_value_is_withheld_and_its_site_still_trains(cli, tmp_path):
    columns = {
        "job": ["astronaut", *["nurse", "clerk"] * 120],
        "once": [731.5, *[""] * 239],
        "dose": [840, *[0] * 239],
    }
    sent, said = summary(cli, tmp_path, columns)
    means = {column["name"]: column["mean"] for column in json.loads(sent)["columns"]}
    assert "astronaut" not in sent and "nurse" in sent and not means["once"] and not means["dose"]
    assert "Withheld" in said and "dose, job, once" in said
    assert cli("schema", tmp_path / "sent.json", "--out", tmp_path / "schema.json")[0] == 0
    schema = f"task.schema_file={tmp_path / 'schema.json'}"
    assert (
        "Read 1 unknown categories"
        in cli("plan", tmp_path / "e.yaml", "--data", "--set", schema)[1]
    )
    assert "astronaut" in summary(cli, tmp_path, columns, "--min-rows", 1)[0]


def test_a_rare_label_is_sent_only_if_the_classes_are_listed(cli, tmp_path):
    labels = {"label": ["progeria", *["ill", "well"] * 120]}
    sent, said = summary(cli, tmp_path, labels)
    assert "progeria" not in sent and "task.classes" in said
    assert "progeria" in summary(cli, tmp_path, labels, classes=["ill", "well", "progeria"])[0]


@pytest.mark.parametrize(
    ("reason", "shared"),
    [
        (
            "it has been trained on a few words: 'mrs_okafor hiv'",
            "it has been trained on a few words",
        ),
        ('it misreads "mrs_okafor"', "it misreads"),
        ("it is far from this node's state", "it is far from this node's state"),
    ],
)
def test_a_bundle_has_a_refusals_reason_without_what_it_quotes(cli, tmp_path, reason, shared):
    (home := tmp_path / "run/nodes/0").mkdir(parents=True)
    write(tmp_path / "run/config.yaml", {"defence": {"name": "ward"}})
    done = events.RoundDone(round=1, neighbours={1: peerward.Verdict(refused=True, reason=reason)})
    event_log.append(home / "events.jsonl", [done])
    assert cli("bundle", tmp_path / "run", "--out", tmp_path / "b.json")[0] == 0
    (site,) = json.loads((tmp_path / "b.json").read_text())["sites"]
    assert site["neighbours"]["1"]["reasons"] == {shared: 1}


def test_a_sites_report_shows_rows_only_if_it_is_asked_to(spawn, cli, tmp_path):
    task = {
        "name": "table",
        "data": str(save(tmp_path / "t.csv", loans(90))),
        "label_column": "late",
    }
    cli("columns", write(tmp_path / "e.yaml", {"task": task}), "--out", tmp_path / "s.json")
    keys = {
        "task": task | {"schema_file": "../s.json"},
        "training": {"rounds": 1},
        "defence": "mean",
    }
    files = [
        write(
            tmp_path / f"{site['id']}/site.yaml",
            site | {"show_samples": True} if site["id"] else site,
        )
        for site in sites(2, **keys)
    ]
    for node in [spawn(*PEERWARD, "node", file) for file in files]:
        node.succeeds()
    for name in ("report.html", "data.json"):
        assert ["Plan: " in (tmp_path / f"{n}/run" / name).read_text() for n in (0, 1)] == [
            False,
            True,
        ]


@pytest.fixture(scope="module")
def digits_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("inspected") / "run"
    settings = tiny(task={"name": "digits", "train_size": 200}, training={"rounds": 1, "epochs": 1})
    peerward.run(settings | {"graph": {"name": "ring", "nodes": 2}}, out)
    return out


@pytest.mark.parametrize(
    "changes",
    [
        {"task": {"name": "planted:task"}},
        {"defence": {"name": "planted:rule"}},
        {"defence": {"name": "ward", "tests": ["planted:test"]}},
        {"attack": {"name": "planted:Attack"}},
    ],
)
def test_no_command_runs_code_that_an_inspected_folder_names(
    digits_run, cli, tmp_path, monkeypatch, changes
):
    monkeypatch.setattr("sys.path", list(sys.path))
    folder = shutil.copytree(digits_run, tmp_path / "run")
    (folder / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n1 / 0")
    write(folder / "config.yaml", yaml.safe_load((folder / "config.yaml").read_text()) | changes)
    model = folder / "nodes/0/model.safetensors"
    for audit in (["audit", folder], ["audit", model, "--reference", model]):
        status, _, error = cli(*audit)
        assert (status, "runs no code" in error) == ((2, True) if "task" in changes else (0, False))
    assert cli("report", folder)[0] == cli("bundle", folder, "--out", tmp_path / "b.json")[0] == 0
    assert not (tmp_path / "ran").exists() and str(folder) not in sys.path


def test_a_script_serves_no_score_that_it_has_not_measured(tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    site = lone_site(tmp_path, defence="alone", metrics=address)
    with peerward.join(torch.nn.Linear(2, 1), site) as peer:
        peer.sync()
        served = (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(f"http://{address}")
            .read()
            .decode()
        )
    assert (
        "peerward_round 1.0" in served
        and "peerward_accuracy" not in served
        and "peerward_loss" not in served
    )
