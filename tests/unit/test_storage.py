"""Nothing that was finished is lost, and nothing is overwritten."""

import errno
import json

import pytest
from support import log, models, tiny

import peerward
from peerward import InputError, RunError
from peerward.core import event_log, events
from peerward.runs import checkpoint

STATEFUL = {
    "ward": {"defence": "ward", "attack": {"name": "sign-flip", "attackers": [1]}},
    "mab": {
        "defence": {"name": "mab", "defenders": 1.0},
        "attack": {"name": "alie", "attackers": [1, 2]},
    },
    "cache": {
        "defence": {"name": "fltrust", "cache": True},
        "attack": {"name": "stale-bomb", "attackers": [1]},
        "training": {"rounds": 3, "participation": 0.5},
    },
}


def fill_disk_at(patch, target, call):
    """From its nth call on, a writer gets half way and then finds the disk full."""
    module, name = target
    real, calls = getattr(module, name), []

    def failing(*arguments):
        calls.append(None)
        if len(calls) < call:
            return real(*arguments)
        path = arguments[0 if module is event_log else 1]
        with path.open("ab") as file:
            file.write(b'{"format": 1, "kind": "rou')
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(module, name, failing)


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_full_disk_at_any_write_resumes_to_the_same_models(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("peerward.runs.report.page.write_report", lambda out: None)
    settings = tiny(**STATEFUL[kind])
    peerward.run(settings, tmp_path / "whole")
    points = [((checkpoint, "save_file"), n) for n in (2, 7, 10, 16, 18)] + [
        ((event_log, "append"), n) for n in (6, 11)
    ]
    for number, (target, call) in enumerate(points):
        out = tmp_path / str(number)
        with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space.*--resume"):
            fill_disk_at(patch, target, call)
            peerward.run(settings, out)
        assert not peerward.run(settings, out, resume=True)["fallen"]
        assert models(out) == models(tmp_path / "whole")
        assert all([e.round for e in log(out, node, "round")] == [1, 2, 3] for node in range(4))


def test_a_log_can_be_followed_while_it_is_rewound(tmp_path):
    path = tmp_path / "events.jsonl"
    event_log.append(path, [events.RoundDone(round=number) for number in (1, 2)])
    tail = event_log.Tail(path)
    assert len(tail.read()) == 2 and not tail.read()
    event_log.rewind(path, 1)
    event_log.append(path, [events.Stopped(round=1, extra={"padding": "x" * 99})])
    assert tail.read()[-1].kind == "stopped"


def test_a_run_folder_is_never_overwritten(tmp_path):
    peerward.run(tiny(), tmp_path)
    before = models(tmp_path)
    with pytest.raises(InputError, match="never overwritten"):
        peerward.run(tiny(), tmp_path)
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        peerward.run(tiny(seed=1), tmp_path, resume=True)
    with pytest.raises(InputError, match="not a run folder"):
        peerward.run(tiny(), tmp_path / "nodes", resume=True)
    peerward.run(tmp_path / "config.yaml", tmp_path, resume=True)
    assert models(tmp_path) == before


def test_damaged_or_newer_files_are_named(tmp_path, cli):
    peerward.run(tiny(), tmp_path)
    (tmp_path / "nodes/2/checkpoint.safetensors").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"nodes/2/checkpoint\.safetensors is damaged"):
        peerward.run(tiny(), tmp_path, resume=True)
    with (tmp_path / "nodes/0/events.jsonl").open("a") as file:
        file.write(json.dumps({"format": 2}) + "\n")
    status, _, error = cli("report", tmp_path)
    assert status == 2 and "has format 2" in error
