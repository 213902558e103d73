"""A round of 4 nodes with 0.5 M parameters and one batch each, beside p2pfl and Flower.

Run benchmarks/install_peers.sh first. Every server listens on 127.0.0.1.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from common import PEERS, Ratio, arguments, free_ports, report
from launched import idle_experiment, launch

HERE = Path(__file__).parent.absolute() / "peers"
ROUNDS = 60


def printed_seconds(command: list[str], folder: Path, env: dict[str, str] | None = None) -> float:
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=150)
    found = re.search(r"^seconds ([\d.]+)", done.stdout, re.MULTILINE)
    if not found:
        raise SystemExit(f"{command[0]} gave no time:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return float(found[1])


def p2pfl(folder: Path) -> float:
    command = [
        str(PEERS / "p2pfl/bin/python"),
        str(HERE / "p2pfl_round.py"),
        *map(str, free_ports(4)),
    ]
    return printed_seconds(command, folder)


def flower(folder: Path) -> float:
    """Its deployment runtime, at its defaults: a SuperLink and four SuperNodes."""
    link, fleet, *ports = map(str, free_ports(6))
    (folder / "config.toml").write_text(
        '[superlink]\ndefault = "here"\n'
        f'[superlink.here]\naddress = "127.0.0.1:{link}"\ninsecure = true\n'
    )
    env = os.environ | {
        "PATH": f"{PEERS / 'flower/bin'}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(folder),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "OMP_NUM_THREADS": "1",
    }
    commands = [
        f"flower-superlink --port {link} --fleet-api-address 127.0.0.1:{fleet} "
        "--disable-runtime-dependency-installation",
        *(f"flower-supernode --port {port} --superlink 127.0.0.1:{link}" for port in ports),
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "flower.log").open("w"))
        for command in commands:
            words = [*command.split(), "--host", "127.0.0.1", "--insecure"]
            process = subprocess.Popen(
                words, env=env, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(os.killpg, process.pid, signal.SIGTERM)
            time.sleep(6 if "superlink --port" in command else 0.5)
        return printed_seconds(
            ["flwr", "run", str(HERE / "flower_app"), "here", "--stream"], folder, env
        )


if __name__ == "__main__":
    out = arguments(__doc__).out
    with tempfile.TemporaryDirectory() as scratch:
        run = launch(idle_experiment(4, ROUNDS + 1), Path(scratch, "ours"))
        ours = (run.when("round", ROUNDS + 1) - run.when("round", 1)) / ROUNDS
        theirs = {"p2pfl": p2pfl(Path(scratch)), "Flower": flower(Path(scratch))}
    report(
        out, "rounds", [Ratio(f"{k} / ours", v, ours, "s", at_least=50) for k, v in theirs.items()]
    )
