"""The numbering of rounds and messages."""

from hypothesis import given
from hypothesis import strategies as st

from peerward.peer.counter import RoundCounter

LAST = 30


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=LAST, max_size=LAST))
def test_however_it_catches_up_its_messages_rise_and_it_ends_in_the_last_round(steps):
    counter, messages = RoundCounter(LAST), []
    for lag, skips in steps:
        if counter.finished.round == LAST:
            break
        counter.begin_round()
        frontier = counter.current.message + lag
        (counter.skip_rounds if skips else counter.renumber)(frontier)
        counter = counter.after_finishing()
        assert counter.next_message == frontier + 1
        messages.append(frontier)
    assert messages == sorted(set(messages))
    assert (counter.finished.round, counter.rounds_done) == (LAST, len(messages))
    if not any(lag and skips for lag, skips in steps):
        assert counter.rounds_done == LAST


def test_closing_rounds_join_neighbours_that_are_further_on_and_are_no_training():
    counter = RoundCounter(1)
    counter.begin_round()
    counter = counter.after_finishing()
    found = []
    for frontier in (0, 4, 9):
        counter.begin_closing(frontier)
        counter = counter.after_finishing()
        found.append(counter.finished.message)
    assert found == [2, 3, 9]
    assert (counter.finished.round, counter.rounds_done) == (1, 1)
