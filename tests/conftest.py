import os
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from consortium import Consortium
from hypothesis import settings
from support import Process, tiny_bert

from peerward.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process. Only for commands that fork nothing and are not nodes."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["peerward", *map(str, arguments)])
        monkeypatch.setattr("peerward.cli.common.stop_on_sigterm", lambda: None)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def spawn(tmp_path_factory):
    """Starts a process, and ends it and its children after the module's tests."""
    started, folder = [], tmp_path_factory.mktemp("output")

    def start(*command, **options):
        started.append(Process(command, folder / f"{len(started)}.txt", **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


@pytest.fixture(scope="session")
def program():
    """The path of a program that the test needs. CI must have it."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if not path:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return path

    return find


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr("peerward.runs.report.page.write_report", lambda out: None)


@pytest.fixture
def own_task(monkeypatch):
    """Makes a function the task `user_models:task`, and returns that name."""

    def use(make):
        monkeypatch.setattr("user_models.current", make)
        return "user_models:task"

    return use


@pytest.fixture
def consortium(tmp_path):
    made = []

    def make(count):
        made.append(Consortium(tmp_path, count))
        return made[-1]

    yield make
    for each in made:
        each.close()
