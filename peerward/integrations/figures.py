"""What a trainer's callback gives its loggers after a round."""

from collections.abc import Mapping

from peerward.core.verdict import Verdict
from peerward.peer.public import Peer
from peerward.runs.trackers import tracker_key, verdict_figures
from peerward.study.names import name_of


def round_figures(peer: Peer, verdicts: Mapping[int, Verdict]) -> dict[str, float]:
    """The verdicts, and every site's scores."""
    names = peer.names
    figures = verdict_figures(verdicts, names)
    for site, scores in peer.scores.items():
        place = name_of(site, names)
        figures |= {tracker_key(place, "scores", key): each for key, each in scores.items()}
    return figures
