"""The commands of docs/study.md, on made-up files, and the pages that they give."""

import json
import re
import shlex
import shutil

import pytest
from safetensors.torch import load_file
from scripts import same
from studies import NAMES, patients
from support import PEERWARD, ROOT, free_ports, until

PAGE = (ROOT / "docs/study.md").read_text()


def command(start, **changes):
    """The page's first command that begins so, with a site's own values in place of North's."""
    line = re.search(rf"^peerward ({start}.*?)( +#.*)?$", PAGE, re.M)[1]
    for old, new in changes.items():
        line = re.sub(rf"--{old} \S+", f"--{old} {new}" if new else "", line)
    return [*PEERWARD, *shlex.split(line)]


@pytest.fixture(scope="module")
def study(spawn, tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    (root / "cards").mkdir()
    ports = dict(zip(NAMES[:3], free_ports(3), strict=True))
    for seed, name in enumerate(NAMES):
        patients(root / name / "patients.csv", 200, seed)
        address = name in ports and f"127.0.0.1:{ports[name]}"
        spawn(*command("card", name=name, address=address), cwd=root / name).succeeds()
        shutil.copy(root / name / f"{name.lower()}.card", root / "cards")
    (root / "heart.yaml").write_text(re.search(r"```yaml\n(# heart.yaml.*?)```", PAGE, re.S)[1])
    signed = spawn(*command("study"), cwd=root).succeeds()
    nodes = {}
    for name in NAMES:
        shutil.copy(root / "study.json", root / name)
    # The site that only dials out starts first, and waits.
    nodes["West"] = spawn(*command("node"), cwd=root / "West")
    until(lambda: "is paused" in nodes["West"].text)
    paused = spawn(*command("status"), "--json", cwd=root / "West").succeeds()
    spawn(*PEERWARD, "health", "site.yaml", cwd=root / "West").succeeds()
    nodes |= {name: spawn(*command("node"), cwd=root / name) for name in NAMES[:3]}
    said = {name: node.succeeds() for name, node in nodes.items()}
    for name in NAMES:
        spawn(*command("export"), cwd=root / name).succeeds()
    spawn(*command("alone"), cwd=root / "North").succeeds()
    return root, signed, said, json.loads(paused)


def test_four_hospitals_export_one_model(study):
    root, signed, said, _ = study
    models = [load_file(root / name / "model/model.safetensors") for name in NAMES]
    assert all(same(model, models[0]) for model in models)
    assert json.loads((root / "West/model/model.json").read_text())["classes"] == ["healthy", "ill"]
    fingerprint = signed.split("every site. Its fingerprint is ")[1].split()[0]
    for text in said.values():
        assert fingerprint in text and "is held by East, North, South, West." in text
        assert not re.search(r"[Nn]ode \d", text)


def test_status_shows_the_whole_study_from_any_site(study, spawn):
    root, _, _, paused = study
    assert {site["name"]: site["state"] for site in paused["sites"]} == {
        **dict.fromkeys(NAMES, "not heard"),
        "West": "paused",
    }
    ended = json.loads(spawn(*command("status"), "--json", cwd=root / "West").succeeds())
    assert ended["is_one_model"] and not ended["is_running"]
    assert all(site["scores"]["accuracy"] > 70 for site in ended["sites"])
    assert re.search(
        r"South +finished +20/20",
        spawn(*command("status"), "--watch", cwd=root / "East").succeeds(),
    )
    assert spawn(*PEERWARD, "health", "site.yaml", cwd=root / "West").wait(60) == 1


def test_the_pages_say_whether_it_succeeded_and_whether_the_site_gained(study, visit):
    root = study[0]
    page = visit(root / "North/site-run/report.html")
    assert "North" in page.inner_text("h1") and "finished" in page.inner_text("#verdict-ending")
    assert page.get_attribute("#verdict-model", "class") == "good"
    assert "together" in page.inner_text("#verdict-gain") and "accuracy" in page.inner_text("#gain")
    page = visit(root / "North/site-run/study.html")
    assert "All 4 sites finished" in page.inner_text("#verdict-ending")
    assert "One model" in page.inner_text("#verdict-model") and "West" in page.inner_text("#sites")


def test_bundles_give_the_same_verdict_and_keep_studies_apart(study, visit, cli):
    root = study[0]
    for name in NAMES:
        assert cli("bundle", root / name / "site-run", "--out", root / "bundles")[0] == 0
    assert cli("report", root / "bundles", "--out", root / "all.html")[0] == 0
    assert "held by East, North, South, West" in visit(root / "all.html").inner_text(
        "#verdict-model"
    )
    other = root / "bundles/node-0.json"
    other.write_text(other.read_text().replace('"heart"', '"lungs"'))
    status, _, error = cli("report", root / "bundles", "--out", root / "all.html")
    assert status == 2 and "'lungs'" in error and "'heart'" in error


def test_a_finished_site_that_is_started_again_waits_for_nobody(study, spawn):
    assert "One model" in spawn(*command("node"), cwd=study[0] / "South").succeeds()
