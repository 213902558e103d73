"""One consortium from its first roster to its report, with real processes and TLS."""

import json
import os
import signal

import pytest
from forks import command
from scripts import Script
from support import summary_of, until, write

ROUNDS = 20
HOSTILE, DIALS_OUT, KILLED, REVOKED, LATE = 1, 2, 3, 4, 5
HONEST = (0, DIALS_OUT, KILLED, LATE)
EDGES = [[a, b] for a in range(5) for b in range(a + 1, 5)]
LATE_EDGES = [[LATE, other] for other in (0, HOSTILE, DIALS_OUT)]
# The experiment only deals out the data and the attack. The roster says who talks to whom.
EXPERIMENT = {
    "task": "digits",
    "graph": {"name": "complete", "nodes": 6},
    "attack": {"name": "patch", "attackers": [HOSTILE]},
    "training": {"rounds": ROUNDS, "epochs": 3},
    "network": {"wire": "compact", "patience": 12},
    "closing_rounds": 12,
    "evaluate": {"every": ROUNDS},
    "threads": 1,
}


@pytest.mark.slow
def test_the_honest_sites_end_with_one_clean_model(consortium, tmp_path, cli):
    group = consortium(6)
    group.addresses[DIALS_OUT] = "inbound"
    write(tmp_path / "experiment.yaml", EXPERIMENT)

    def start(node, *flags, knows=()):
        site = group.site(node, knows, consortium="test", experiment="../experiment.yaml")
        arguments = ["node", write(tmp_path / f"{node}/node.yaml", site), *flags]
        group.scripts[node] = Script(tmp_path / str(node), command, arguments=arguments)

    def start_while_the_rest_stand_still(node, *flags, knows=()):
        """Or they would finish while it loads."""
        running = [s.process.pid for s in group.scripts.values() if s.process.is_alive()]
        before = len(group.events(node, "start"))
        for pid in running:
            os.kill(pid, signal.SIGSTOP)
        start(node, *flags, knows=knows)
        until(lambda: len(group.events(node, "start")) > before)
        for pid in running:
            os.kill(pid, signal.SIGCONT)

    def after(rounds):
        until(lambda: len(group.events(0, "round")) >= rounds)

    group.sign(range(5), to=range(5), edges=EDGES)
    for node in range(5):
        start(node)
    after(3)
    group.scripts[KILLED].process.kill()
    after(6)
    start_while_the_rest_stand_still(KILLED, "--resume")
    after(9)
    group.sign(range(6), to=[KILLED], edges=EDGES + LATE_EDGES)
    until(lambda: len(group.events(HOSTILE, "roster")) == 2)
    start_while_the_rest_stand_still(LATE, knows=[HOSTILE])
    after(13)
    stolen = str(group.certs / f"node-{REVOKED}/node.pem")
    group.sign(range(6), to=[0], edges=EDGES + LATE_EDGES, revoked=[stolen])

    for node in HONEST:
        assert group.scripts[node].status() == 0, group.scripts[node].text
    assert group.scripts[REVOKED].status() == 1
    assert "revoke" in group.scripts[REVOKED].text
    summaries = [summary_of(tmp_path / f"{node}/run") for node in HONEST]
    accuracies = [summary["accuracy"] for summary in summaries]
    assert min(accuracies) > 93 and max(accuracies) - min(accuracies) <= 0.5
    assert max(summary["attack_success"] for summary in summaries) < 3
    judged = (event.data["neighbours"].get(str(HOSTILE), {}) for event in group.events(0, "round"))
    assert any(verdict.get("refused") for verdict in judged)

    assert group.heard(0)[-1] == {HOSTILE, DIALS_OUT, KILLED, LATE}
    assert any(KILLED not in heard for heard in group.heard(0))
    # The hostile site may be a round ahead, and then has no state for the newcomer's first round.
    given = (event.data["neighbours"] for event in group.events(LATE, "round"))
    first = next(verdicts for verdicts in given if str(HOSTILE) in verdicts)
    assert first[str(HOSTILE)]["weight"] == 0

    for node in HONEST:
        assert cli("bundle", tmp_path / f"{node}/run", "--out", tmp_path / "bundles")[0] == 0
        (site,) = json.loads((tmp_path / f"bundles/node-{node}.json").read_text())["sites"]
        assert site["distance"] < 1e-3
    assert cli("report", tmp_path / "bundles", "--out", tmp_path / "all.html")[0] == 0
    assert "node 1's states were refused by node 0, 2, 3, 5" in (tmp_path / "all.html").read_text()
