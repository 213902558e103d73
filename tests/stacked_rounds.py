"""Rounds of the simulator with and without training as one batch."""

import tempfile
from pathlib import Path
from unittest import mock

from support import log

from peerward.lab import cohort
from peerward.lab.experiment import load
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.lab.simulator import run_round, start_all


def simulated(settings, is_batched):
    """Each node's last state, its losses, and how many nodes were in each batch after the trial."""
    experiment = load(settings)
    workload = load_workload(experiment)
    places = assignments(make_plan(experiment), workload)
    spy = mock.patch.object(cohort, "train_stacked", wraps=cohort.train_stacked)
    with tempfile.TemporaryDirectory() as out, spy as calls:
        trainers = start_all(Setup(experiment, workload), places, Path(out))
        together = cohort.Cohort(trainers[0].node.spec.models) if is_batched else None
        for number in range(1, experiment.training.rounds + 1):
            run_round(trainers, number, together)
        losses = [each.loss for node in range(len(places)) for each in log(out, node, "round")]
    widths = [len(call.args[1]) for call in calls.call_args_list[1:]]
    return [vars(trainer.node.state) for trainer in trainers], losses, widths
