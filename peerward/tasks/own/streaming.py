"""A user's data, read afresh on every pass so that it need not fit in memory."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from peerward.core.errors import InputError
from peerward.core.randomness import generators_in, reseeded
from peerward.core.seeds import derive
from peerward.tasks.base import Data, training_order, training_steps
from peerward.tasks.batches import tensors_of

# A stream is shuffled within a window of this many samples or bytes.
_WINDOW_SAMPLES, _WINDOW_BYTES = 1024, 32 << 20


def as_data(source: Any, split: str, own_batch_size: bool = True) -> Data:
    """With `own_batch_size`, a DataLoader's batch size holds over that of the experiment."""
    if isinstance(source, Data):
        return source
    if isinstance(source, loading.DataLoader):
        loader, size = source, source.batch_size if own_batch_size else None
    elif isinstance(source, loading.Dataset) or _is_indexable(source):
        loader, size = loading.DataLoader(source), None
    elif isinstance(source, tuple | list) and len(source) > 1:
        loader, size = loading.DataLoader(_Columns(source, split), collate_fn=_as_it_is), None
    elif callable(source) and split == "train":
        return PerNode(source)
    else:
        raise InputError(
            f"The {split} data is a {type(source).__name__}. Give a tuple of inputs and targets, "
            "a Dataset, an IterableDataset or a DataLoader."
        )
    if isinstance(loader.dataset, loading.IterableDataset):
        return Stream(loader, size)
    return Rows.of(loader, size)


def _is_indexable(source: Any) -> bool:
    """Whether it is a list of samples, or a data set that does not derive from torch's."""
    if isinstance(source, list):
        return len(source) > 2
    arrays = (tuple, str, dict, Tensor, np.ndarray)
    return hasattr(source, "__getitem__") and not isinstance(source, arrays)


def _as_it_is(batch: Any) -> Any:
    return batch


class _Columns(loading.Dataset[Any]):
    """Arrays with a row for each sample. A batch is taken from them in one step."""

    def __init__(self, arrays: Iterable[Any], split: str) -> None:
        self._columns = [_tensor(array) for array in arrays]
        if len({len(column) for column in self._columns}) > 1:
            shapes = " and ".join(str(tuple(column.shape)) for column in self._columns)
            raise InputError(f"The {split} data has shapes {shapes}. Give each a row a sample.")

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return tuple(column[rows] for column in self._columns)


def _tensor(array: Any) -> Tensor:
    """NumPy and pandas hold float64 by default, where models hold float32."""
    if isinstance(array, Tensor):
        return array.detach()
    tensor = torch.tensor(np.asarray(array))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


def reloaded(loader: loading.DataLoader[Any], dataset: Any, **how: Any) -> Iterable[Any]:
    """A loader with the same collation and workers, which leaves the user's own untouched."""
    settings = {
        "collate_fn": loader.collate_fn,
        "num_workers": loader.num_workers,
        "worker_init_fn": loader.worker_init_fn,
        "timeout": loader.timeout,
        "multiprocessing_context": loader.multiprocessing_context,
        "prefetch_factor": loader.prefetch_factor,
    }
    return loading.DataLoader(dataset, **settings | how)


def _seeded_pass(
    loader: loading.DataLoader[Any],
    rng: torch.Generator | None,
    batches: Callable[[int, torch.Generator], Iterable[Any]],
) -> Iterator[Any]:
    """Simulated nodes share one loader, so its own generators are seeded anew for each pass."""
    seed = derive(0 if rng is None else rng.get_state().numpy().tobytes().hex())
    with reseeded(seed, generators_in(loader)):
        yield from batches(seed, torch.Generator().manual_seed(seed))


@dataclass(frozen=True, eq=False)
class Rows(Data):
    """Some rows of a data set that can be indexed. A sampler draws from the whole of it on each
    pass, and a node takes the draws that fall among its own rows."""

    loader: loading.DataLoader[Any]
    batch_size: int | None
    rows: Tensor
    sampler: Iterable[Any] | None = None
    labels: Tensor | None = None

    @classmethod
    def of(cls, loader: loading.DataLoader[Any], batch_size: int | None) -> "Rows":
        sampler: Any = loader.sampler
        rows = torch.arange(len(loader.dataset))  # type: ignore[arg-type]
        if _has_batch_sampler(loader):
            return cls(loader, batch_size, rows, loader.batch_sampler)
        listed = sampler.indices if type(sampler) is loading.SubsetRandomSampler else sampler
        if isinstance(listed, list | tuple | range | np.ndarray | Tensor):
            return cls(loader, batch_size, torch.as_tensor(listed, dtype=torch.int64))
        shuffles = type(sampler) is loading.RandomSampler and not sampler.replacement
        plain = type(sampler) is loading.SequentialSampler or (
            shuffles and len(sampler) == len(rows)
        )
        return cls(loader, batch_size, rows, None if plain else sampler)

    @property
    def size(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        labels = None if self.labels is None else self.labels[index]
        return replace(self, rows=self.rows[index], labels=labels)

    def every_row(self) -> "Rows":
        """The same rows, each once and in order, whatever the sampler would draw."""
        return replace(self, sampler=None)

    def steps(self, size: int) -> int | None:
        size = self.batch_size or size
        if self.sampler is not None or self.loader.batch_sampler is None:
            return None
        if self.loader.drop_last:
            return max(1, self.size // size)
        return training_steps(self.size, size)

    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator[Any]:
        def read(seed: int, for_workers: torch.Generator) -> Iterable[Any]:
            batched = self.loader.batch_sampler is not None
            order = self._order(self.batch_size or size if batched else 1, rng, seed)
            how: dict[str, Any] = (
                {"batch_sampler": (rows.tolist() for rows in order)}
                if batched
                else {"sampler": map(int, order), "batch_size": None}
            )
            return reloaded(self.loader, self.loader.dataset, generator=for_workers, **how)

        return _seeded_pass(self.loader, rng, read)

    def _order(self, size: int, rng: torch.Generator | None, seed: int) -> Iterable[Tensor]:
        if self.sampler is None and rng is None:
            return self.rows.split(size)
        if self.sampler is None:
            assert rng is not None
            order = [self.rows[places] for places in training_order(self.size, size, rng)]
        else:
            order = self._sampled(size, rng, seed)
        if rng is not None and self.loader.drop_last and len(order) > 1:
            return [rows for rows in order if len(rows) == size]
        return order

    def _sampled(self, size: int, rng: torch.Generator | None, seed: int) -> list[Tensor]:
        assert self.sampler is not None
        if rng is not None:
            torch.randint(2, (1,), generator=rng)  # The next pass must get another seed.
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(seed % 2**31)
        mine = torch.zeros(len(self.loader.dataset), dtype=torch.bool)  # type: ignore[arg-type]
        mine[self.rows] = True
        if _has_batch_sampler(self.loader):
            drawn = (torch.as_tensor(rows, dtype=torch.int64) for rows in self.sampler)
            return [own for rows in drawn if len(own := rows[mine[rows]])]
        rows = torch.from_numpy(np.fromiter(self.sampler, np.int64))
        return [own for own in rows[mine[rows]].split(size) if len(own)]


def _has_batch_sampler(loader: loading.DataLoader[Any]) -> bool:
    return loader.batch_size is None and loader.batch_sampler is not None


@dataclass(frozen=True, eq=False)
class Stream(Data):
    """An iterable data set. Every node reads all of it, and keeps the samples that are its own:
    those at `positions`, or else its share of each run of as many samples as there are nodes."""

    loader: loading.DataLoader[Any]
    batch_size: int | None
    positions: Tensor | None = None
    labels: Tensor | None = None
    limit: int | None = None
    node: int = 0
    nodes: int = 1

    @property
    def size(self) -> int | None:
        return None if self.positions is None else len(self.positions)

    def __getitem__(self, index: Tensor | slice) -> "Stream":
        if self.positions is not None:
            labels = None if self.labels is None else self.labels[index]
            return replace(self, positions=self.positions[index], labels=labels)
        assert isinstance(index, slice)
        if index.step:
            return replace(self, node=index.start, nodes=index.step)
        return replace(self, limit=min(filter(None, (self.limit, index.stop)), default=None))

    def every_row(self) -> "Stream":
        """The whole stream, in the order that positions refer to."""
        return replace(self, loader=_without_workers(self.loader))

    def steps(self, size: int) -> int | None:
        return None if self.size is None else -(-self.size // (self.batch_size or size))

    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator[Any]:
        def read(seed: int, for_workers: torch.Generator) -> Iterable[Any]:
            if rng is not None:
                torch.randint(2, (1,), generator=rng)  # The next pass must get another seed.
            # Workers each see their own part of a stream, so they cannot count places in it.
            counted = self.positions is not None or self.limit is not None
            loader = _without_workers(self.loader) if counted else self.loader
            return reloaded(
                loader,
                _OwnSamples(self, None if rng is None else seed),
                batch_size=loader.batch_size and (self.batch_size or size),
                drop_last=loader.drop_last and rng is not None,
                generator=for_workers,
            )

        return _seeded_pass(self.loader, rng, read)

    def owned(self) -> Iterator[bool]:
        """For each place in the stream, whether its sample is this node's."""
        if self.positions is not None:
            mine = np.zeros(int(self.positions.max()) + 1, bool)
            mine[self.positions.numpy()] = True
            return iter(mine)
        # The deal is shuffled, or data that cycles through its classes would give a node just one.
        deal = random.Random(0)
        owners = (n for _ in count() for n in deal.sample(range(self.nodes), self.nodes))
        return islice((owner == self.node for owner in owners), self.limit)


def _without_workers(loader: loading.DataLoader[Any]) -> loading.DataLoader[Any]:
    return loading.DataLoader(
        loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, drop_last=loader.drop_last
    )


class _OwnSamples(loading.IterableDataset[Any]):
    def __init__(self, stream: Stream, seed: int | None) -> None:
        self._stream, self._seed = stream, seed

    def __iter__(self) -> Iterator[Any]:
        dataset: Any = self._stream.loader.dataset
        own = (sample for mine, sample in zip(self._stream.owned(), dataset, strict=False) if mine)
        return own if self._seed is None else _shuffled(own, random.Random(self._seed))


def _shuffled(samples: Iterator[Any], rng: random.Random) -> Iterator[Any]:
    window: list[Any] = []
    room = 0
    for sample in samples:
        if not room:
            size = sum(tensor.nbytes for tensor in tensors_of(sample).values())
            room = max(1, min(_WINDOW_SAMPLES, _WINDOW_BYTES // max(1, size)))
        window.append(sample)
        if len(window) >= room:
            yield window.pop(rng.randrange(len(window)))
    rng.shuffle(window)
    yield from window


@dataclass(frozen=True, eq=False)
class PerNode(Data):
    """Data that the user has divided already: `make(node, nodes)` gives one node's."""

    make: Callable[[int, int], Any]

    @property
    def size(self) -> None:
        return None

    def __getitem__(self, index: Tensor | slice) -> Data:
        assert isinstance(index, slice)
        if index.stop:
            raise InputError("task.train_size cannot cut data that is given for each node.")
        return as_data(self.make(index.start or 0, index.step or 1), "train")

    def batches(self, size: int, rng: torch.Generator | None = None) -> Iterator[Any]:
        return self[0::1].batches(size, rng)
