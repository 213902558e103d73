"""The public sets, and the fetching of one into the cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pyarrow import parquet
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from peerward.core.errors import InputError, RunError, brief, unknown
from peerward.core.files import locked, remove_unfinished_writes, whole_folder
from peerward.data.public import formats
from peerward.data.public.cache import cached
from peerward.data.public.download import Published, download


@dataclass(frozen=True)
class PublicSet:
    """`tables` is given the paths of the `files`, in their order."""

    credit: str
    files: Sequence[Published]
    tables: Callable[..., formats.Tables]


_GTSRB = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/GTSRB_Final_"
_CIFAR = "https://www.cs.toronto.edu/~kriz/cifar-"
_HUB = "https://huggingface.co/datasets/"
_PUBMED = (
    "https://raw.githubusercontent.com/Franck-Dernoncourt/pubmed-rct/"
    "17ed2cb0590decfca0266add0c76f254f67232b4/PubMed_20k_RCT_numbers_replaced_with_at_sign/"
)
SETS = {
    "gtsrb": PublicSet(
        "Stallkamp, Schlipsing, Salmen and Igel, 2011",
        [
            Published(f"{_GTSRB}Training_Images.zip", "md5", "f33fd80ac59bff73c82d25ab499e03a3"),
            Published(f"{_GTSRB}Test_Images.zip", "md5", "c7e4e6327067d32654124b0fe9e82185"),
            Published(f"{_GTSRB}Test_GT.zip", "md5", "fe31e9c9270bbcd7b84b7f21a9d9d9e5"),
        ],
        formats.gtsrb,
    ),
    "cifar10": PublicSet(
        "Krizhevsky, 2009",
        [Published(f"{_CIFAR}10-binary.tar.gz", "md5", "c32a1d4ab5d03f1284b67883e8d87530")],
        partial(formats.cifar, 1),
    ),
    "cifar100": PublicSet(
        "Krizhevsky, 2009",
        [Published(f"{_CIFAR}100-binary.tar.gz", "md5", "03b5dce01913d631647c71ecec9e9cb8")],
        partial(formats.cifar, 2),
    ),
    "femnist": PublicSet(
        "Caldas et al., 2018, from NIST Special Database 19",
        [
            Published(
                f"{_HUB}flwrlabs/femnist/resolve/df739a2b09df2b5cc1ec93107659b9a9a8566487/data/"
                "train-00000-of-00001.parquet",
                "sha256",
                "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b",
            )
        ],
        formats.femnist,
    ),
    "pubmed": PublicSet(
        "Dernoncourt and Lee, 2017",
        [
            Published(f"{_PUBMED}train.txt", "git", "e18c57ad8d5881acd5cbd05feed7320e2131220b"),
            Published(f"{_PUBMED}test.txt", "git", "8d0bbd483b1d4700c7da58c4caf56a588eb71a89"),
        ],
        formats.pubmed,
    ),
    "dolly": PublicSet(
        "Conover et al., 2023 (CC BY-SA 3.0)",
        [
            Published(
                f"{_HUB}databricks/databricks-dolly-15k/resolve/"
                "bdd27f4d94b9c1f951818a7da7fd7aeea5dbff1a/databricks-dolly-15k.jsonl",
                "sha256",
                "2df9083338b4abd6bceb5635764dab5d833b393b55759dffb0959b6fcbf794ec",
            )
        ],
        formats.dolly,
    ),
}


def fetch(name: str, mirror: str | None = None) -> str:
    """Returns what to tell the user. The set's folder appears only once it is whole."""
    if (name := name.strip().lower().replace("-", "")) not in SETS:
        raise unknown("data set", name, SETS)
    if mirror and not mirror.startswith(("https://", "http://", "file://")):
        raise InputError(
            f"--mirror is {brief(mirror)}. Begin it with https://, http:// or file://."
        )
    folder, public = cached(name), SETS[name]
    # Ranks and sites that share this disk wait for one download.
    with locked(folder.parent, math.inf):
        if folder.exists():
            return f"{name} is already in {folder}. Delete that folder to fetch it again."
        remove_unfinished_writes(folder.parent)
        try:
            with whole_folder(folder) as partial_folder:
                train, test = _fill(partial_folder, public, mirror)
        except OSError as error:
            raise RunError(
                f"Cannot write {folder}: {error}. Set PEERWARD_DATA to another folder."
            ) from None
    sizes = f"{train:,} training and {test:,} test samples"
    return f"Wrote {name} to {folder}: {sizes}. It is by {public.credit}."


def _fill(folder: Path, public: PublicSet, mirror: str | None) -> tuple[int, int]:
    paths = [folder / file.name for file in public.files]
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        for file, path in zip(public.files, paths, strict=True):
            address = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.address
            download(file, address, path, progress)
    train, test = public.tables(*paths)
    for path in paths:
        path.unlink()
    parquet.write_table(train, folder / "train.parquet")
    parquet.write_table(test, folder / "test.parquet")
    return len(train), len(test)
