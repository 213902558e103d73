"""The private rows of a script, and whether the rows for audits are among them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from peerward.core.errors import InputError
from peerward.core.state import checksum
from peerward.tasks.batches import length_of, map_tensors, tensors_of

# This many private rows are compared with the audit rows.
_COMPARED, _AT_ONCE = 2048, 64
# Two sets of rows have a few alike by chance. Past this share of the audit rows, they overlap.
_MOST_ALIKE = 0.1


class PrivateRows:
    """Raises unless the loader gives each of a fixed set of rows once in an epoch."""

    def __init__(self, loader: Any) -> None:
        is_sized = isinstance(loader, DataLoader) and not isinstance(
            loader.dataset, IterableDataset
        )
        if not is_sized or not loader.batch_size or not len(loader.dataset):
            raise InputError(
                "make_private needs a DataLoader with a batch_size over a Dataset with a length."
            )
        self.dataset, self._collate = _rows_of(loader), loader.collate_fn
        self.count = len(self.dataset)
        if len(_origins(self.dataset)) < self.count:
            raise InputError(
                "The loader has some rows several times, and the budget covers a row once. Weigh "
                "each row's loss instead."
            )

    def collate(self, samples: Sequence[Any]) -> Any:
        """No samples give a batch of the usual form, with nothing in it."""
        if len(samples):
            return self._collate(samples)
        one = self._collate([self.dataset[0]])
        return map_tensors(lambda _, tensor: tensor[:0] if tensor.ndim else tensor, one)

    def spread(self, count: int) -> list[Any]:
        """Samples from all over the data, which may be sorted by class. A few rows are repeated."""
        return [self.dataset[at * self.count // count] for at in range(count)]

    def require_apart_from(self, audit: Any, batches: Sequence[Any]) -> None:
        """`batches` were read from `audit`. Rows are told by their place, and by their values."""
        public = audit if isinstance(audit, Dataset) else None
        if isinstance(audit, DataLoader):
            is_subset = isinstance(audit.sampler, SubsetRandomSampler)
            public = _rows_of(audit) if is_subset else audit.dataset
        is_indexed = public is not None and not isinstance(public, IterableDataset)
        if (is_indexed and _origins(public) & _origins(self.dataset)) or self._has_rows_of(batches):
            raise InputError(
                "audit= holds rows of the loader that is to be private. Audits decide what is "
                "mixed and sent, and no noise protects them. Give audit= only rows that are not "
                "private."
            )

    def _has_rows_of(self, batches: Sequence[Any]) -> bool:
        public = [each for batch in batches for each in row_checksums(batch)]
        count = min(self.count, _COMPARED)
        places = torch.arange(count) * self.count // count
        parts = ([self.dataset[at] for at in some.tolist()] for some in places.split(_AT_ONCE))
        private = (each for part in parts for each in row_checksums(self._collate(part)))
        return overlap(public, private, count / self.count)


def overlap(public: Sequence[str], private: Iterable[str], share: float = 1.0) -> bool:
    """From the checksums of the audit rows, and of a `share` of the private rows."""
    # Where few rows are possible, as in a table of flags, equal values do not mean one row.
    if len(set(public)) <= (1 - _MOST_ALIKE) * len(public):
        return False
    return len(set(public) & set(private)) > max(1, _MOST_ALIKE * len(public) * share)


def _rows_of(loader: DataLoader[Any]) -> Any:
    sampler: Any = loader.sampler
    if type(sampler) is SubsetRandomSampler:
        return Subset(loader.dataset, [int(at) for at in sampler.indices])
    is_plain = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and not sampler.replacement
    )
    if not is_plain or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        raise InputError(
            "Private batches draw every row at one rate, so they cannot follow the loader's "
            f"sampler ({type(sampler).__name__}). Give a loader without one, over a "
            "torch.utils.data.Subset of the rows to train on."
        )
    return loader.dataset


def _origins(dataset: Any) -> set[Hashable]:
    """For each row, the data set that it comes from and its place there."""
    places = range(len(dataset))
    while isinstance(dataset, Subset):
        places, dataset = [int(dataset.indices[at]) for at in places], dataset.dataset  # type: ignore[assignment]
    return {(id(dataset), at) for at in places}


def row_checksums(batch: Any) -> list[str]:
    """One for each row."""
    count = length_of(batch)
    fields = [each for each in tensors_of(batch).values() if each.shape[:1] == (count,)]
    return [
        checksum(field[at : at + 1] for field in fields) for at in range(count if fields else 0)
    ]
