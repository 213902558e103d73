import os
import shutil
import signal
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from consortium import Consortium
from forks import Command
from hypothesis import settings
from support import ENVIRONMENT, PEERWARD, Process, skip_charts, tiny, tiny_bert

import peerward
from peerward.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ.update(ENVIRONMENT)
# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
ROW_LABELS_STAY = """[...document.querySelectorAll("div.scroll")].every(box => {
    box.scrollLeft = box.scrollWidth;
    const label = box.querySelector("td, th").getBoundingClientRect();
    box.scrollLeft = 0;
    return label.left >= 0 && label.width < 0.6 * innerWidth;
})"""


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
        output = folder / f"{len(started)}.txt"
        if list(command[: len(PEERWARD)]) == PEERWARD:
            started.append(Command(command[len(PEERWARD) :], output, **options))
        else:
            started.append(Process(command, output, **options))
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


@pytest.fixture(autouse=True)
def charts_only_for_a_browser(request, monkeypatch):
    if "visit" not in request.fixturenames:
        skip_charts(monkeypatch.setattr)


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr("peerward.runs.report.page.write_report", lambda out: None)


@pytest.fixture
def run_ward(tmp_path, no_reports):
    """Runs `ward` on digits at four nodes, in a folder of this name, and returns the summary."""

    def summary(name="run", resume=False, **changes):
        keys = tiny(task="digits", graph={"name": "complete", "nodes": 4}, defence="ward")
        keys |= {"checkpoints": resume}
        return peerward.run(keys | changes, tmp_path / name, quiet=True, resume=resume)

    return summary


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


@pytest.fixture(scope="module")
def visit(program):
    """Opens a page in a real browser, and holds it to what every page must be."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        path = program("chromium", "chromium-browser", "google-chrome")
        browser = playwright.chromium.launch(executable_path=path, args=flags)

        def open_page(file):
            page, trouble = browser.new_page(offline=True), []
            page.on(
                "request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url)
            )
            page.on("console", lambda message: trouble.append(message.text))
            page.goto(file.as_uri())
            assert not trouble
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            for width, theme, ground in ((390, "dark", "21, 24, 28"), (1280, "light", "255")):
                page.set_viewport_size({"width": width, "height": 800})
                page.emulate_media(color_scheme=theme)
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert ground in page.evaluate("getComputedStyle(document.body).backgroundColor")
                assert page.evaluate(ROW_LABELS_STAY)
            return page

        yield open_page
        browser.close()
