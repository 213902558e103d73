"""Real processes that start in a moment, since they fork from a server that has loaded torch."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys

from support import ENVIRONMENT, Output, skip_charts

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "grpc",
        "peerward.cli",
        "peerward.joining.join",
        "peerward.joining.sharded.shards",
        "peerward.launch.processes",
        "peerward.launch.site",
        "peerward.runs.report.page",
        "scipy.stats",
        "sklearn.datasets",
        "pytest",
    ]
)


def start_afresh(folder, environment):
    """Gives a forked process what a new one would have."""
    gc.freeze()  # Collections would otherwise walk, and so copy, all that the server has imported.
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)


def command(arguments, prepare=None, charts=False):
    """The `peerward` command."""
    from peerward.cli import main

    if not charts:
        skip_charts(setattr)
    if prepare:
        prepare()
    sys.argv = ["peerward", *map(str, arguments)]
    main()


def _run_command(arguments, output, folder, environment, charts):
    os.setsid()
    start_afresh(folder, environment)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1), os.dup2(file, 2)
    command(arguments, charts=charts)


class Command(Output):
    """The `peerward` command in a session of its own, with the methods of a `Popen`."""

    def __init__(self, arguments, output, env=None, cwd=None, charts=False):
        self.output = output
        output.touch()
        work = arguments, output, cwd or os.getcwd(), ENVIRONMENT | (env or {}), charts
        self._process = CONTEXT.Process(target=_run_command, args=work)
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.text[-3000:], timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)
