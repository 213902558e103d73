"""Cards and study files: what they hold, what they refuse, and how members change."""

import json
import subprocess

import pytest
from studies import NAMES, make_card, patients, sign
from support import write

import peerward
from peerward.joining.settings import read_settings
from peerward.study import certificates
from peerward.study.study_file import read_study, study_text


@pytest.fixture
def cards(cli, tmp_path):
    return [make_card(cli, tmp_path, name) for name in NAMES[:3]]


def settings_at(card):
    return read_settings(card.with_name("study.json"), ranked=False)


def test_one_file_gives_each_site_its_id_neighbours_and_settings(cli, tmp_path, cards):
    status, text = sign(
        cli, tmp_path, cards, attendance=3, weights={"north": 1, "South": 2, "East": 3}
    )
    study = read_study(tmp_path / "organiser/study.json")
    assert status == 0 and study.fingerprint in text
    assert study.roster.names() == {0: "East", 1: "North", 2: "South"}
    assert study.roster.weights() == {0: 3, 1: 1, 2: 2}
    with (tmp_path / "North/site.yaml").open("a") as file:
        file.write("defence: {trust: [south]}\nrun: fold 2\n")
    north = settings_at(cards[0])
    assert (north.id, north.study.attendance, north.closing_rounds) == (1, 3, 50)
    assert (north.study.run, list(north.defence.trust)) == ("test/fold 2", [2])
    assert north.site.links(tmp_path, print).neighbours == (0, 2)
    assert "PRIVATE" not in cards[0].read_text() + cards[0].with_name("study.json").read_text()


def test_both_ends_print_one_fingerprint_for_a_card(cli, tmp_path, cards):
    _, said, _ = cli("card", "--name", "West", "--out", tmp_path / "West")
    fingerprint = said.split("fingerprint is ")[1].split()[0]
    assert (
        f"{fingerprint}  West, inbound"
        in sign(cli, tmp_path, [*cards, tmp_path / "West/west.card"])[1]
    )


def test_the_same_command_adds_and_revokes_and_a_revoked_card_stays_out(cli, tmp_path, cards):
    sign(cli, tmp_path, cards)
    first = read_study(tmp_path / "organiser/study.json")
    status, text = sign(cli, tmp_path, [*cards[:2], make_card(cli, tmp_path, "Abbey")])
    second = read_study(tmp_path / "organiser/study.json")
    assert status == 0 and "key of East" in text
    assert second.roster.names() == {1: "North", 2: "South", 3: "Abbey"}
    assert second.certificates[1] == first.certificates[1]
    assert second.roster.revoked == {f"{first.certificates[0].serial_number:x}": 0}
    status, text = sign(cli, tmp_path, cards)
    assert status == 2 and "east.card has a key that this study has revoked" in text
    assert sign(cli, tmp_path, [*cards[:2], make_card(cli, tmp_path, "East", "--new-key")])[0] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("127.0.0.1", "127.0.0.2"), "is forged"),
        (lambda text: text[:-40], "is not a card file"),
        (lambda text: "[" * 100_000, "is not a card file"),
        (lambda text: text + " " * 2**24, "larger than the limit"),
        (lambda text: text.replace('"North"', '"\\u001b[2J"'), "not a valid card"),
    ],
)
def test_a_bad_card_is_refused_by_name(cli, tmp_path, cards, change, message):
    cards[0].write_text(change(cards[0].read_text()))
    status, text = sign(cli, tmp_path, cards)
    assert status == 2 and "north.card" in text and message in text
    assert not (tmp_path / "organiser/study.json").exists()


def test_a_card_may_not_come_twice_or_be_for_another_study(cli, tmp_path, cards):
    assert "have the same name" in sign(cli, tmp_path, [*cards, cards[0]])[1]
    other = make_card(cli, tmp_path, "West", "--study", "lungs")
    assert "west.card is a card for the study 'lungs'" in sign(cli, tmp_path, [*cards, other])[1]


LOOSENINGS = [
    {"defence": {"name": "mean"}},
    {"privacy": {"epsilon": 100}},
    {"share_scores": True},
    {"imports": ["."]},
    {"network": {"slow_sites": [1], "quorum": 0.5}},
    {"task": {"name": "os:system"}},
    {"task": {"name": "text", "data": "/etc"}},
    {"task": {"name": "text", "model": "../model"}},
    {"plaintext": True},
]


@pytest.mark.parametrize("settings", LOOSENINGS)
def test_a_study_names_no_code_and_loosens_nothing_even_if_it_is_signed(
    cli, tmp_path, cards, settings
):
    assert sign(cli, tmp_path, cards, **settings)[0] == 2
    sign(cli, tmp_path, cards)
    content = json.loads(cards[0].with_name("study.json").read_text())["study"]
    key = certificates.read_key(tmp_path / "organiser/authority/authority.key")
    cards[0].with_name("study.json").write_text(study_text(key, **content | {"settings": settings}))
    with pytest.raises(peerward.InputError, match=r"study\.json"):
        settings_at(cards[0])


def test_a_site_takes_no_changed_file_and_none_of_a_second_organiser(cli, tmp_path, cards):
    sign(cli, tmp_path, cards, seed=1)
    file = cards[0].with_name("study.json")
    settings_at(cards[0])
    file.write_text(file.read_text().replace('"seed": 1', '"seed": 2'))
    with pytest.raises(peerward.InputError, match="is forged"):
        settings_at(cards[0])
    sign(cli, tmp_path / "impostor", cards)
    with pytest.raises(peerward.InputError, match="another organiser"):
        settings_at(cards[0])


def test_a_study_maps_values_and_keeps_its_columns_when_a_site_joins(cli, tmp_path):
    def card(name, seed):
        data = patients(tmp_path / name / "patients.csv", 150, seed)
        return make_card(cli, tmp_path, name, "--data", data, "--label", "diagnosis")

    cards = [card("North", 1), card("South", 2)]
    recode = {"Diagnosis": {"well": [0], "ill": [1, 2, 3, 4]}, "smoker": {"any": ["yes", "no"]}}
    task = {"recode": recode, "ignore": ["pressure"]}
    assert "Classes: ill, well." in sign(cli, tmp_path, cards, task=task)[1]
    before = read_study(tmp_path / "organiser/study.json").table
    sign(cli, tmp_path, [*cards, card("East", 3)], task=task)
    assert read_study(tmp_path / "organiser/study.json").table == before
    status, text, _ = cli("plan", tmp_path / "East/study.json", "--data")
    assert status == 0 and "2 classes" in text and "the study ignores it: Pressure" in text
    status, text = sign(cli, tmp_path, cards, task={"recode": {"age": {"old": [80]}}})
    assert status == 2 and "has as numbers" in text


def test_certificates_pass_a_strict_check(program, tmp_path):
    certificates.make_cluster(tmp_path, 1)
    command = [program("openssl"), "verify", "-x509_strict", "-CAfile", "authority.pem", "node.pem"]
    subprocess.run(command, cwd=tmp_path / "node-0", check=True)


def test_status_before_a_start_says_so(cli, tmp_path):
    status, _, error = cli("status", write(tmp_path / "site.yaml", {"id": 0}))
    assert status == 2 and "No node has been started" in error
