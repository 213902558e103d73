"""`peerward.run`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peerward.core.errors import PREFIX, InputError, RunError
from peerward.core.settings import dump_yaml
from peerward.lab.experiment import Experiment, load
from peerward.launch.run import run_experiment
from peerward.runs.stored import CONFIG, SUMMARY, read_json


def run(
    experiment: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Runs an experiment, given as a file or a dict, in the folder `out`; returns its summary.

    `overrides` has dotted keys, like `--set`. Raises InputError before any node starts if the
    input is bad, and RunError if the run fails.
    """
    loaded = load(experiment if isinstance(experiment, Mapping) else Path(experiment), overrides)
    out = os.path.expanduser(out)
    if loaded.transport == "memory":
        return run_experiment(loaded, Path(out), resume, quiet)
    flags = ["--resume"] * resume + ["--quiet"] * quiet
    _in_fresh_process(loaded, ["--out", os.path.abspath(out), *flags])
    return read_json(Path(out) / SUMMARY)


def _in_fresh_process(experiment: Experiment, arguments: list[str]) -> None:
    """The caller may have used CUDA, gRPC or threads, after which it is not safe to fork."""
    names = [section.name for section in (experiment.task, experiment.defence, experiment.attack)]
    names += [str(getattr(experiment.attack, key, "")) for key in ("edit", "success")]
    for name in names:
        if name.startswith("__main__:"):
            raise InputError(
                f"Other processes cannot import '{name}'. Move it to a module, or use "
                "'transport: memory'."
            )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, CONFIG)
        file.write_text(dump_yaml(experiment.resolved()), encoding="utf-8")
        command = [sys.executable, "-m", "peerward", "run", str(file), *arguments]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
            try:
                _, errors = child.communicate()
            finally:
                child.terminate()
                child.wait()
    before, found, message = errors.rpartition(PREFIX)
    if not child.returncode:
        sys.stderr.write(errors)
        return
    sys.stderr.write(before)
    kind = InputError if found and child.returncode == 2 else RunError
    raise kind(message.strip() or f"The run ended with status {child.returncode}.")
