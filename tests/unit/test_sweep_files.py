"""Which cells a sweep file gives, and what a sweep says of its progress."""

import pytest
from support import tiny, write

from peerward import InputError
from peerward.lab.sweep import load_sweep
from peerward.launch.sweep_progress import SweepProgress


@pytest.fixture
def file(tmp_path):
    grid, skip = {"defence.name": ["mean", "ward"]}, [{"defence.name": "ward", "seed": 2}]
    sweep = {"base": tiny(), "grid": grid, "skip": skip, "seeds": [0, 1, 2]}
    return write(tmp_path / "s.yaml", sweep)


def test_cells_are_skipped_and_picked_by_seed(file):
    assert len(load_sweep(file, {}, {})) == 5
    (cell,) = load_sweep(file, {}, {"seed": 2})
    assert (cell.labels, cell.experiment.seed) == ({"defence.name": "mean"}, 2)
    with pytest.raises(InputError, match="seed"):
        load_sweep(file, {}, {"seed": 3})


def test_the_time_left_follows_the_cells_that_are_alike(file):
    quick, slow, *rest = cells = load_sweep(file, {}, {})
    progress = SweepProgress(cells, {}, slots=1)
    assert progress.words(0) == "0 of 5 cells"
    for cell, began, ended in ((quick, 0, 60), (slow, 60, 660)):
        progress.begin(cell, began)
        progress.end(cell, ended, has_finished=True)
    assert progress.words(660) == "2 of 5 cells, about 12 min left"
    resumed = SweepProgress(rest, {quick: 60, slow: 600}, slots=2)
    assert resumed.words(0) == "2 of 5 cells, about 10 min left"
    resumed.begin(rest[1], 0)
    assert resumed.words(420) == "2 of 5 cells, about 3 min left"
