"""Runs a cell in the simulator, without a report, a saved model or a score before the end."""

from pathlib import Path

from peerward.core.machine import CPU
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments
from peerward.lab.simulator import run_round, start_all
from peerward.lab.trainer import Trainer
from peerward.tasks.base import TrainingHook
from peerward.tasks.training import train
from ward import measures
from ward.cells import Result
from ward.recordings import save_round


class UnscoredTrainer(Trainer):
    def evaluate(self) -> None:
        pass


def start_nodes(setup: Setup, scratch: Path) -> list[Trainer]:
    plan = make_plan(setup.experiment)
    plan.require_met()
    return start_all(setup, assignments(plan, setup.workload), scratch)


def simulate(setup: Setup, scratch: Path, recording: Path | None) -> Result:
    experiment, rounds = setup.experiment, setup.experiment.training.rounds
    # Nobody hears attackers under `oracle`, but some optimise the trigger that is measured.
    optimises_trigger = bool(setup.backdoor and setup.backdoor.state)
    attackers_matter = not experiment.rule_type.honest_only or optimises_trigger or bool(recording)
    trainers = [_lean(trainer, attackers_matter) for trainer in start_nodes(setup, scratch)]
    peers = [trainer.node for trainer in trainers]
    honest = [trainer.node for trainer in trainers if not trainer.attacker]

    for number in range(1, rounds + 1):
        starts = [peer.state.vector for peer in peers] if recording else []
        run_round(trainers, number)
        if recording:
            for peer, start in zip(peers, starts, strict=True):
                save_round(recording, number, peer, start)
    result = measures.scored(setup, [peer.state for peer in honest])

    if experiment.closing_rounds:
        for number in range(1, experiment.closing_rounds + 1):
            run_round(trainers, rounds + number)
        measures.add_closing(result, setup, [peer.state for peer in honest])

    folders = {peer.id: scratch for peer in honest}
    attackers = {peer.id for peer in peers} - folders.keys()
    measures.add_audits(result, folders, attackers, experiment.training.epochs)
    return result


def _lean(trainer: Trainer, attackers_matter: bool) -> Trainer:
    """The trainer without its scoring. An attacker that does not matter sits every round out."""
    parts = dict(vars(trainer))
    if trainer.attacker and not attackers_matter:
        parts["takes_part"] = lambda node, number: False
    return UnscoredTrainer(**parts)


def train_pooled(setup: Setup) -> Result:
    """One model on all the rows, with the sites' recipe and as many epochs."""
    experiment, workload, models = setup.experiment, setup.workload, setup.models(CPU)
    recipe, model = experiment.training.recipe, models.model
    for number in range(1, recipe.rounds + 1):
        seed = derive(experiment.seed, number, "pooled")
        with seeded(seed, CPU):
            train(workload.objective, model, workload.train, recipe, TrainingHook(), number, seed)
    return measures.scored(setup, [models.schema.read(model)])
