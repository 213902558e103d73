"""Where a script's messages go."""

import subprocess
import sys

SCRIPT = """
import logging, torch, peerward

logging.getLogger("peerward").addHandler(logging.FileHandler("own.log"))
logging.getLogger("peerward").setLevel(logging.WARNING)
model = torch.nn.Linear(2, 1)
with peerward.join(model, {"id": 0, "defence": "alone", "out": "run"}) as peer:
    model.weight.data.fill_(float("nan"))
    peer.sync()
"""


def test_a_handler_and_a_level_that_the_script_sets_replace_stderr(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    (line,) = (tmp_path / "own.log").read_text().splitlines()
    assert "was undone" in line
    assert "peerward" not in done.stderr
