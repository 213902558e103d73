"""The package as a user installs it, away from the checkout. Its dependencies are this venv's."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from support import ROOT, summary_of, write

PIP = [sys.executable, "-m", "pip", "--quiet"]


def install(source, folder):
    subprocess.run([*PIP, "install", "--no-deps", "--target", folder / "site", source], check=True)
    environment = {"PYTHONPATH": str(folder / "site")}
    where = [sys.executable, "-c", "import peerward; print(peerward.__file__)"]
    assert subprocess.check_output(where, cwd=folder, env=environment, text=True).startswith(
        str(folder)
    )
    return folder / "site/bin/peerward", environment


@pytest.mark.slow
def test_the_demo_from_a_wheel_shows_the_backdoor_without_the_defence_and_not_with_it(
    spawn, tmp_path
):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    command, environment = install(*tmp_path.glob("*.whl"), tmp_path)
    spawn(command, "demo", "--out", "demo", cwd=tmp_path, env=environment).succeeds()
    open_run, defended = summary_of(tmp_path / "demo/mean"), summary_of(tmp_path / "demo/ward")
    assert open_run["attack_success"] > 50
    assert defended["attack_success"] < 15 and defended["accuracy"] > 85
    assert len({node["pid"] for node in defended["nodes"]}) == len(defended["nodes"])


@pytest.mark.slow
def test_from_a_git_url_a_run_draws_its_live_table_on_a_terminal(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    command, environment = install(f"git+{ROOT.as_uri()}", tmp_path)
    settings = {"task": "digits", "graph": {"nodes": 3}, "training": {"rounds": 2, "epochs": 1}}
    ours, theirs = pty.openpty()
    run = subprocess.Popen(
        [command, "run", write(tmp_path / "e.yaml", settings), "--out", "out"],
        cwd=tmp_path,
        env=os.environ | environment | {"TERM": "xterm", "COLUMNS": "100"},
        stdout=theirs,
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert run.wait() == 0 and b"attack success %" in screen and b"\x1b[" in screen
    assert (tmp_path / "out/report.html").exists()
