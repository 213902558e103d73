"""Trials of an experiment's parts on a few samples, so that bad input is refused before any node
starts. None runs a backward pass or an optimiser's step: on a machine with a GPU both start CUDA,
even for a model on the CPU, and the process could then not fork."""

import torch

from peerward.core.errors import InputError, users_code
from peerward.core.state import generator
from peerward.lab.attacks.base import Attack, Backdoor
from peerward.lab.attacks.payload import OnAnswers
from peerward.lab.evaluate import Scorer
from peerward.lab.experiment import Experiment
from peerward.runs.kept import Kept
from peerward.tasks.base import Samples, Workload
from peerward.tasks.batches import length_of
from peerward.tasks.instructions.objective import Answering
from peerward.tasks.training import Optimiser, set_training
from peerward.tasks.twin import copy_of
from peerward.tasks.working_models import WorkingModels

_SUCCESS_TRIAL_ROWS = 16


def backdoor_of(experiment: Experiment, workload: Workload) -> Backdoor | None:
    attack, task = experiment.attack_type, workload.task
    plants = attack.backdoor.__func__ is not Attack.backdoor.__func__  # type: ignore[attr-defined]
    if issubclass(attack, OnAnswers) and not isinstance(workload.objective, Answering):
        raise InputError(
            f"The attack '{experiment.attack.name}' is for the task 'instruct'. Use 'phrase'."
        )
    if task is None:
        if plants or attack.needs_classes:
            raise InputError(
                f"The attack '{experiment.attack.name}' does not apply to this task: it needs a "
                f"classifier, and {workload.objective.why_no_classifier}. Use an attack on the "
                "update, such as sign-flip, gaussian, alie or ipm, or a backdoor of your own with "
                "'poison'."
            )
        return None
    backdoor = attack.backdoor(experiment.attack, task, experiment.seed)
    if backdoor is None:
        return None
    if backdoor.state and experiment.transport != "memory":
        raise InputError(
            f"The attackers of '{experiment.attack.name}' share a trigger that they optimise, "
            "which separate processes cannot. Use 'transport: memory'."
        )
    for key, label in (("target", backdoor.target), ("source", backdoor.source)):
        if label is not None and label >= task.classes:
            raise InputError(
                f"attack.{key} is {label} but the task's classes run from 0 to {task.classes - 1}. "
                f"Set attack.{key} to one of them."
            )
    if backdoor.target == backdoor.source:
        raise InputError("attack.source and attack.target are the same class. Change one.")
    return backdoor


def check_task(
    experiment: Experiment,
    workload: Workload,
    models: WorkingModels,
    scorer: Scorer,
    backdoor: Backdoor | None,
) -> None:
    if backdoor and next(scorer.victims(1), None) is None:
        raise InputError(
            "The test set has no sample on which to measure attack success. "
            "Raise task.test_size, or change attack.source."
        )
    train, recipe = workload.train, experiment.training.recipe
    batch: object
    if isinstance(train, Samples):
        # For text, the sample with the least padding is the one most likely not to fit.
        longest = (train.inputs >= 0).sum(1).argmax() if train.inputs.dtype == torch.int32 else 0
        batch = train[torch.tensor([0, longest])]
    else:
        with users_code("The training data cannot be read", "Check the data set."):
            batch = next(train.batches(max(2, recipe.batch_size), generator(0)), None)
        if batch is None:
            raise InputError("The training data gave no batch. It must be readable many times.")
    sample = models.audit_data([batch])
    if isinstance(sample, Samples):
        _check_logits(models, sample[torch.tensor([0, -1])])
    _check_training(experiment, workload, models, batch)
    if workload.metrics or not isinstance(train, Samples):
        tried = 2 if workload.objective.language else experiment.evaluate.sample
        with users_code("The model cannot be scored on the test data", "Check its batches."):
            scorer.measure(models.model.eval(), workload.test[:tried])
    if scorer.user_backdoor:
        poisoned = scorer.user_backdoor.poisoned(batch)
        fix = "Keep its inputs and targets within what the model and the loss take."
        with users_code("The loss fails on the batch that attack.edit returns", fix):
            workload.objective.loss(models.model.eval(), poisoned)
        scorer.user_success(models.model, workload.test[:_SUCCESS_TRIAL_ROWS])
    experiment.rule_type.require_fit(models, sample)


def _check_logits(models: WorkingModels, samples: Samples) -> None:
    shape = "×".join(map(str, samples.inputs.shape[1:]))
    fix = "Change the model, or task.size or task.max_tokens."
    with users_code(f"The model does not fit the task's inputs of {shape}", fix):
        logits = models.logits(models.model.eval(), samples)
    if logits.shape != (2, models.task.classes):
        raise InputError(
            f"The model does not fit the task: for 2 samples of {models.task.classes} classes it "
            f"gives logits of shape {tuple(logits.shape)}. Give it one output a class, or set "
            "the task's classes."
        )


def _check_training(
    experiment: Experiment, workload: Workload, models: WorkingModels, batch: object
) -> None:
    """The trial is on a copy, since a forward pass in training mode moves running statistics."""
    model, recipe = copy_of(models.model), experiment.training.recipe
    if length_of(batch) > 1:
        set_training(model, models.frozen_norms)
    with users_code("The loss fails in training mode", "Check the model's output there."):
        loss = workload.objective.loss(model, batch)
    if not getattr(loss, "requires_grad", False):
        raise InputError("The loss has no gradient. Compute it from the model that it is given.")
    fix = "They are called as optimizer(model) and scheduler(optimizer)."
    with users_code("The task's optimiser or scheduler fails", fix):
        optimiser = Optimiser(model, recipe, workload.optimizer)
        optimiser.begin_round(1, workload.train.steps(recipe.batch_size))
    if workload.optimizer.keep:
        Kept(optimiser.parts()).state()
