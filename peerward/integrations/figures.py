"""What a trainer's callback gives its loggers after a round."""

from collections.abc import Mapping

from peerward.core.verdict import Verdict
from peerward.joining.settings import Settings
from peerward.peer.public import Peer
from peerward.runs.record import node_folder
from peerward.runs.trackers import tracker_key, verdict_figures
from peerward.study.heard_file import read_heard
from peerward.study.names import name_of


def round_figures(
    settings: Settings, peer: Peer, verdicts: Mapping[int, Verdict]
) -> dict[str, float]:
    """The verdicts, and every site's scores."""
    heard = settings.id is not None and read_heard(node_folder(settings.out, settings.id))
    names = heard.names if heard else {}
    figures = verdict_figures(verdicts, names)
    for site, scores in peer.scores.items():
        place = name_of(site, names)
        figures |= {tracker_key(place, "scores", key): each for key, each in scores.items()}
    return figures
