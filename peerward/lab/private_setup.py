"""Checks that an experiment can be trained privately, and gives each node its private trainer."""

import torch

from peerward.core.errors import InputError
from peerward.data.options import Reading
from peerward.lab.experiment import Experiment
from peerward.privacy.ledger import Ledger
from peerward.privacy.models import refuse_statistics
from peerward.privacy.rows import overlap, row_checksums
from peerward.privacy.trainer import PrivateTrainer
from peerward.runs.store import Store
from peerward.tasks.base import Data, Samples, Workload
from peerward.tasks.working_models import WorkingModels


def refuse_train_size(experiment: Experiment) -> None:
    if experiment.privacy and experiment.task.train_size:
        raise InputError(
            "With task.train_size, one row more would push another out of the training data, which "
            "'privacy' does not cover. Remove it, and give task.data only the rows to train on."
        )


class PrivateSetup:
    def __init__(self, experiment: Experiment, workload: Workload, models: WorkingModels) -> None:
        assert experiment.privacy is not None
        self._experiment, self._options, task = experiment, experiment.privacy, experiment.task
        if experiment.training.autocast:
            raise InputError("Private training runs in float32. Remove training.autocast.")
        if ":" in task.name or workload.task is None:
            raise InputError(
                "'privacy' covers the built-in classifiers, as another task may take ranges and "
                "classes from its data. Train it in a script, with peer.make_private."
            )
        refuse_statistics(models.model)
        if not (getattr(task, "classes", None) or getattr(experiment.source, "classes", None)):
            raise InputError("Under 'privacy', no class is taken from the data. Set task.classes.")
        experiment.source.require_declared(task, "Under 'privacy'")
        if not getattr(experiment.source, "classes", None):
            # Only an experiment on a public set, which is cut before it is dealt out, may do so.
            refuse_train_size(experiment)
        options, self._public = self._options, None
        if options.audit_is_public or (options.audit_data and options.audit_rows):
            raise InputError("Set only one of privacy.audit_data and privacy.audit_rows.")
        if options.audit_data:
            self._public = self._read_public(workload.train)
        elif experiment.rule_type.audits != "none" and not options.audit_rows:
            raise InputError(
                f"{experiment.defence.name}'s audits decide what is mixed and sent, and no noise "
                "protects them. Set privacy.audit_data to data that is not private or, in an "
                "experiment, privacy.audit_rows to a number of each node's rows."
            )

    def _read_public(self, private: Data) -> Samples:
        task = self._experiment.task
        changes = {
            "data": self._options.audit_data,
            "train_size": None,
            "test_size": None,
            "group": False,
        }
        public = self._experiment.source.load(
            task.model_copy(update=changes), Reading(renumber=False)
        )
        assert isinstance(public.train, Samples) and isinstance(public.test, Samples)
        rows = Samples.joined([public.train, public.test])
        assert isinstance(private, Samples)
        # They are padded alike, so that equal texts are equal rows.
        both = Samples.joined([rows, private])
        sums = row_checksums((both.inputs, both.labels))
        is_same_path = self._options.audit_data == getattr(task, "data", None)
        if is_same_path or overlap(sums[: len(rows)], sums[len(rows) :]):
            raise InputError(
                "privacy.audit_data holds rows of task.data, which is private. Give other data."
            )
        return rows

    def for_node(
        self, data: Data, models: WorkingModels, store: Store
    ) -> tuple[PrivateTrainer, Samples]:
        """The trainer, and the data that the node's defence may see."""
        assert isinstance(data, Samples) and models.objective is not None
        count = self._options.audit_rows or 0
        if count >= len(data):
            raise InputError(
                f"privacy.audit_rows leaves none of a node's {len(data)} rows to train."
            )
        # The rows are spread over the shard, which may be in order of class.
        is_public = torch.zeros(len(data), dtype=torch.bool)
        is_public[torch.arange(count) * len(data) // max(1, count)] = True
        public = data[is_public] if self._public is None else self._public.to(models.device)
        ledger, recipe = Ledger(self._options, store), self._experiment.training.recipe
        trainer = PrivateTrainer(self._options, models.objective, data[~is_public], recipe, ledger)
        return trainer, public
