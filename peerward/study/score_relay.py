"""Gives all honest sites the same table of a round's scores, a fixed number of rounds later.

This is the broadcast of Dolev and Strong (1983), with one step in each round's message. A site
signs its score, and each site that accepts a score passes it on. The first few steps need no other
signature, since those would be most of the traffic. Each later step needs one more, which the site
that passes it on adds. By the step that needs the signatures of all other sites, a score that one
honest site has accepted has reached all the honest sites that are connected, however late or
selectively a liar released it. A site that signs two scores for a round is left out of that round
by all. It does no I/O.
"""

from collections.abc import Callable, Iterator
from math import isqrt
from typing import Annotated, Any

from pydantic import Field, ValidationError

from peerward.core.errors import brief
from peerward.core.refusal import Refused
from peerward.study.options import RunName
from peerward.study.packing import packed, unpacked
from peerward.study.signer import Signer, forged, short_form
from peerward.study.status import MAX_SITES, Sent, SiteId, Whole

_PURPOSE = b"peerward score 1\n"


def _free_steps(sites: int) -> int:
    """How many steps a score may take with one signature. That crosses most graphs of this size."""
    return max(1, isqrt(sites) - 1)


def rounds_to_settle(sites: int) -> int:
    """A lone site's score is known a round later too."""
    return max(1, _free_steps(sites) + sites - 2)


class Score(Sent):
    run: RunName
    site: SiteId
    incarnation: Whole
    round: Whole
    value: float

    @property
    def signed_part(self) -> bytes:
        return f"{self.site} {self.incarnation} {self.round} {self.value.hex()} {self.run}".encode()


class _Chain(Sent):
    score: Score
    signatures: Annotated[dict[SiteId, str], Field(max_length=MAX_SITES)]


class _Packet(Sent):
    """`is_due` says that the sender's patience has run out."""

    chains: list[_Chain] = Field(default_factory=list)
    certificates: dict[SiteId, str] = Field(default_factory=dict, max_length=MAX_SITES)
    is_due: bool = False


class ScoreRelay:
    """`incarnation_of` gives that of a site, where it is known."""

    def __init__(
        self, site: int, run: str, signer: Signer, incarnation_of: Callable[[int], int | None]
    ) -> None:
        self._site = site
        self._run = run
        self._signer = signer
        self._incarnation_of = incarnation_of
        # By round and site, these are the values that were accepted. Two are enough to tell.
        self._values: dict[int, dict[int, list[float]]] = {}
        self._settled = 0
        self._to_send: list[_Chain] = []
        self._certificates = {site: signer.certificate}
        self._shown: set[str] = set()

    def add_own(self, number: int, value: float) -> None:
        """Call it once for a round, just before the next round's message goes out."""
        if self._site not in self._values.get(number, {}):
            site, incarnation = self._site, self._incarnation_of(self._site) or 0
            score = Score(
                run=self._run, site=site, incarnation=incarnation, round=number, value=value
            )
            self._accept(self._with_own(_Chain(score=score, signatures={})))

    def _with_own(self, chain: _Chain) -> _Chain:
        own = {self._site: self._signer.sign(_PURPOSE, chain.score.signed_part)}
        return _Chain(score=chain.score, signatures=chain.signatures | own)

    def _accept(self, chain: _Chain) -> None:
        score = chain.score
        self._values.setdefault(score.round, {}).setdefault(score.site, []).append(score.value)
        self._to_send.append(chain)

    def pack(self, is_due: bool) -> bytes:
        """What goes with this round's message."""
        chains, self._to_send = self._to_send, []
        signers = {site for chain in chains for site in chain.signatures}
        whole = {site: self._certificates[site] for site in signers}
        # A neighbour that has missed a certificate here finds it in its site's status.
        shown = {s: short_form(each) if each in self._shown else each for s, each in whole.items()}
        self._shown.update(whole.values())
        packet = _Packet(chains=chains, certificates=shown, is_due=is_due)
        return packed(packet.model_dump_json(exclude_defaults=True).encode())

    def take(self, data: bytes, number: int, sites: int) -> bool:
        """Takes what came in round `number`, and returns whether its sender's patience has run
        out. Raises at the first score that no honest neighbour would pass on."""
        try:
            packet = _Packet.model_validate_json(unpacked(data, "score"))
        except ValidationError:
            raise Refused("score", "scores that are not valid") from None
        found = {site: self._signer.in_full(each) for site, each in packet.certificates.items()}
        certificates = {site: each for site, each in found.items() if each is not None}
        unknown = found.keys() - certificates.keys()
        for chain in packet.chains:
            last_round = chain.score.round + _free_steps(sites) + len(chain.signatures) - 1
            is_wanted = self._is_new(chain.score, number) and number <= last_round
            can_check = unknown.isdisjoint(chain.signatures)
            if is_wanted and can_check and self._is_signed(chain, certificates):
                self._certificates |= {s: certificates.get(s, "") for s in chain.signatures}
                self._accept(chain if number < last_round else self._with_own(chain))
        return packet.is_due

    def _is_new(self, score: Score, number: int) -> bool:
        if score.run != self._run:
            raise Refused(
                "score", f"a replayed score of node {score.site}, from {brief(score.run)}"
            )
        is_open = self._settled < score.round < number
        # An earlier run of the same name would make an honest site seem to sign two scores.
        is_of_this_run = self._incarnation_of(score.site) in (None, score.incarnation)
        held = self._values.get(score.round, {})
        known = held.get(score.site, [])
        has_room = len(known) < 2 and len(held) < MAX_SITES
        return is_open and is_of_this_run and has_room and score.value not in known

    def _is_signed(self, chain: _Chain, certificates: dict[int, str]) -> bool:
        """Whether all its signers are members. Raises if one of them has not signed."""
        if chain.score.site not in chain.signatures:
            raise forged("score", chain.score.site)
        for site, signature in chain.signatures.items():
            certificate, data = certificates.get(site, ""), chain.score.signed_part
            if not self._signer.has_signed(site, certificate, _PURPOSE, data, signature):
                raise forged("score", site)
        return all(self._signer.is_member(s, certificates.get(s, "")) for s in chain.signatures)

    def settle(self, through: int) -> Iterator[tuple[int, dict[int, float]]]:
        """Each round up to this one that is not yet settled, with its scores by site."""
        for number in sorted(each for each in self._values if each <= through):
            held = self._values.pop(number)
            yield number, {site: values[0] for site, values in held.items() if len(values) == 1}
        self._settled = max(self._settled, through)

    def state_dict(self) -> dict[str, Any]:
        packet = _Packet(chains=self._to_send, certificates=self._certificates)
        values = [[number, list(held.items())] for number, held in self._values.items()]
        return {"values": values, "settled": self._settled, "to_send": packet.model_dump_json()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        packet = _Packet.model_validate_json(saved["to_send"])
        self._values = {number: dict(held) for number, held in saved["values"]}
        self._settled = saved["settled"]
        self._to_send = packet.chains
        self._certificates = packet.certificates | {self._site: self._signer.certificate}
