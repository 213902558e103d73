"""The liveness table, and real mailboxes on a simulated clock."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from peerward.net.liveness import TRANSITIONS, Cause, State
from peerward.net.mailbox import Mailbox
from peerward.net.messages import Message, NetworkOptions

STEP = 0.25
OPTIONS = NetworkOptions(deadline=10, patience=30, startup=1000)


def test_the_specification_has_the_codes_table():
    rows = re.findall(r"^\| `([A-Z]+)` \|(.*)\|$", (ROOT / "protocol/SPEC.md").read_text(), re.M)
    written = {state: [cell.strip(" `") for cell in cells.split("|")] for state, cells in rows}
    assert written == {
        state.name: [TRANSITIONS[state][c].name if c in TRANSITIONS[state] else "" for c in Cause]
        for state in State
    }


def simulate_line(training, rounds=12, up_at=None):
    """Nodes in a line, each with its own time to train. Returns who went on without whom."""
    now, nodes, up_at = 0.0, range(len(training)), up_at or {}
    beside = {n: [m for m in (n - 1, n + 1) if m in nodes] for n in nodes}
    boxes, ready, queues, dropped = {}, {}, {}, set()
    while len(boxes) < len(nodes) or any(box.round <= rounds for box in boxes.values()):
        now += STEP
        assert now < 5000, "a node hangs"
        for n in nodes:
            if n not in boxes and now >= up_at.get(n, 0):
                boxes[n] = Mailbox(beside[n], rounds + 1, OPTIONS, lambda: now)  # noqa: B023
                boxes[n].allow_startup(OPTIONS.startup)
                boxes[n].open(1)
                ready[n] = now + training[n]
        for n, box in boxes.items():
            for m in set(beside[n]) & boxes.keys():
                if box.round > rounds and not queues.get((n, m)):
                    boxes[m].lost(n)
                else:
                    boxes[m].heard(n, box.policy.starting_hops(), box.round)
                while (queue := queues.get((n, m))) and queue[0].round <= boxes[m].round:
                    boxes[m].accept(n, queue[0].round, lambda queue=queue: queue[0])
                    queue.pop(0)
            if box.round > rounds or now < (ready[n] or 0):
                continue
            if ready[n]:
                ready[n] = None
                for m in beside[n]:
                    queues.setdefault((n, m), []).append(Message(n, box.round, None))
            if box.pending(beside[n]):
                box.wait(STEP)
            else:
                dropped |= {(n, m) for m in box.collect(beside[n]).missing}
                box.open(box.round + 1)
                ready[n] = now + training[n]
    return dropped


@given(st.lists(st.floats(0.5, 3), min_size=7, max_size=7), st.floats(15, 60))
def test_only_the_node_that_is_slower_than_the_deadline_is_left_out(others, slow):
    assert simulate_line([slow, *others]) - {(0, 1)} == {(1, 0)}


def test_a_site_that_starts_late_is_waited_for_nine_hops_away():
    assert not simulate_line([1] * 10, up_at={0: 500})


@pytest.mark.parametrize(
    ("from_the_start", "number", "position"),
    [(0, 2, 1), (1, 5, 5), (1, 5, 4), (0, 5, 4), (9, 5, 4)],
)
def test_no_claim_holds_a_node_beyond_twice_the_deadline(from_the_start, number, position):
    now = 0.0
    box = Mailbox([1], 9, OPTIONS, lambda: now)
    box.allow_startup(OPTIONS.startup)
    box.heard(1, from_the_start, 1)
    box.open(number)
    while box.pending([1]):
        box.heard(1, from_the_start or 8, position)
        box.wait(STEP)
        now += STEP
    assert OPTIONS.deadline <= now <= 2 * OPTIONS.deadline + 2 * STEP
