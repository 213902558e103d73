"""Which triggers a node keeps, and which of those it unlearns."""

from types import SimpleNamespace

from peerward.defences.ward.charges import Charge
from peerward.defences.ward.pool import Exhibit, Pool
from peerward.defences.ward.triggers import _backed


def exhibit(target, compact=True):
    trigger = SimpleNamespace(target=target, source=None, compact=compact, describe=dict)
    return Exhibit(trigger, b"trigger", origin=0)


def pool_after(*guilts):
    """There is a dictionary of guilt by trigger for each neighbour."""
    pool, tried = Pool([], None, 10), list({each: None for of in guilts for each in of})
    pool.update(tried, dict(enumerate(guilts)), {})
    return pool


def test_a_second_trigger_toward_a_class_is_kept_only_as_some_neighbours_strongest():
    first, again, other = exhibit(7), exhibit(7), exhibit(2)
    assert pool_after({first: 3, again: 2, other: 1.5}).exhibits == [first, other]
    assert pool_after({first: 3}, {again: 2}).exhibits == [first, again]


def test_a_faint_trigger_needs_more_power_to_be_unlearnt_than_a_sticker():
    sticker, weak, strong = exhibit(1), exhibit(2, compact=False), exhibit(3, compact=False)
    pool = pool_after({sticker: 1.1, weak: 1.2, strong: 2})
    assert pool.proven() == [strong, weak, sticker] and pool.certain() == [strong, sticker]


def test_alarm_counts_only_where_the_other_tests_that_can_tell_see_a_trace():
    named, other = exhibit(7), exhibit(2)
    alarms, place = {named: 0.3, other: 0.9}, Charge(0.5, "", target=7)

    def backed(skewed=False, **screened):
        return _backed(alarms, {named: 0.2, other: 0.8}, screened, skewed)

    assert backed(place=place) == {named: 0.3}
    assert backed() == backed(place=place._replace(blurred=True)) == alarms
    assert not backed(words=Charge(0.4, "")) and backed(words=Charge(0.6, "")) == alarms
    assert backed(skewed=True) == {other: 0.9}
