"""Deals the training samples to the nodes."""

from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from peerward.core.errors import InputError, listed
from peerward.core.options import Index, Options, Positive
from peerward.core.seeds import derive
from peerward.tasks.base import Workload
from peerward.tasks.own.streaming import Rows


class PartitionOptions(Options):
    name: Literal["iid", "dirichlet", "column"] = "iid"
    alpha: Positive = 0.5
    column: str | None = None
    # Each of these classes is held by one node alone.
    rare: dict[Index, Index] = Field(default_factory=dict)
    seed: int | None = None

    @model_validator(mode="after")
    def _column_is_named(self) -> Self:
        if (self.name == "column") != (self.column is not None):
            raise ValueError("'name: column' and 'column' go together")
        if "alpha" in self.model_fields_set and self.name != "dirichlet" and self.alpha != 0.5:
            raise ValueError("'alpha' needs 'name: dirichlet'")
        return self


def partition(
    workload: Workload, nodes: int, options: PartitionOptions, seed: int
) -> list[Tensor | slice]:
    """Each node's indices into the training samples, or its share of a stream."""
    size = workload.train.size
    if size is None:
        if options.name != "iid" or options.rare:
            key = "rare" if options.rare else options.name
            raise InputError(
                f"partition '{key}' needs data that can be indexed, and this is a stream. "
                "Use 'iid', or give the task train=function(node, nodes)."
            )
        return [slice(node, None, nodes) for node in range(nodes)]
    rng = np.random.default_rng(derive(seed if options.seed is None else options.seed, "shards"))
    owners = np.empty(size, np.int64)
    if options.name == "iid":
        owners = rng.permutation(size) % nodes
        advice = "Raise task.train_size or lower graph.nodes."
    elif options.name == "dirichlet":
        labels = _labels(workload, size, "dirichlet").numpy()
        for label in np.unique(labels):
            members = rng.permutation(np.flatnonzero(labels == label))
            ends = np.cumsum(rng.dirichlet(np.full(nodes, options.alpha)))[:-1] * len(members)
            owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
        advice = "Raise partition.alpha or task.train_size, or change partition.seed."
    else:
        if workload.groups is None:
            raise InputError(f"This task has no column '{options.column}' to partition by.")
        groups = workload.groups.numpy()
        owners = rng.permutation(groups.max() + 1)[groups] % nodes
        advice = f"'{options.column}' has only {groups.max() + 1} values. Lower graph.nodes."
    if options.rare:
        labels = _labels(workload, size, "rare").numpy()
        for label, node in options.rare.items():
            if node >= nodes or label not in labels:
                raise InputError(
                    f"partition.rare gives class {label} to node {node}. Name a class that has "
                    f"training samples, and a node under {nodes}."
                )
            owners[labels == label] = node
    sizes = np.bincount(owners, minlength=nodes)
    if not sizes.all():
        raise InputError(
            f"The shard of node {listed(np.flatnonzero(sizes == 0))} is empty. {advice}"
        )
    return list(torch.from_numpy(np.argsort(owners, kind="stable")).split(sizes.tolist()))


def _labels(workload: Workload, size: int, key: str) -> Tensor:
    train = workload.train
    if train.labels is None and workload.task and isinstance(train, Rows):
        batches = train.every_row().batches(workload.task.eval_batch)
        labels = torch.cat([workload.objective.samples(batch).labels for batch in batches])
    else:
        labels = torch.empty(0) if train.labels is None else train.labels
    if len(labels) != size:
        raise InputError(f"partition '{key}' needs one class for each sample. Use 'iid'.")
    return labels
