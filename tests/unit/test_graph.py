import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from peerward import InputError
from peerward.lab.experiment import load
from peerward.lab.graphs.layout import lay_out
from peerward.lab.graphs.placement import place
from peerward.lab.plan import make_plan
from peerward.net.topology import GraphOptions, build


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),
    [
        ("scale-free", 20, 36),
        ("random-regular", 20, 40),
        ("grid", 20, 31),
        ("grid", 7, 8),
        ("ring", 5, 5),
        ("complete", 5, 10),
    ],
)
def test_graphs(name, nodes, edges):
    graph = lay_out(GraphOptions(name=name, nodes=nodes), 0.0, 0.2, "topology", False, 0).graph
    assert sorted(graph) == list(range(nodes))
    assert graph.number_of_edges() == edges and nx.is_connected(graph)


@given(
    st.sampled_from(["scale-free", "random-regular"]),
    st.sampled_from(["topology", "random"]),
    st.integers(0, 999),
)
def test_no_defender_place_is_eclipsed(name, placement, seed):
    layout = lay_out(GraphOptions(name=name), 0.3, 0.2, placement, False, seed)
    assert (len(layout.attackers), len(layout.places)) == (6, 4)
    assert not layout.attackers & layout.places
    for node in layout.places:
        hostile = layout.attackers & set(layout.graph[node])
        assert len(hostile) < math.ceil(layout.graph.degree[node] / 2)


def test_the_layout_does_not_depend_on_the_rule():
    defences = [
        "mean",
        "ward",
        {"name": "mab", "defenders": 1.0},
        {"name": "mab", "placement": "random"},
    ]
    base = tiny(graph={"name": "scale-free"}, attack={"name": "ipm"})
    layouts = [make_plan(load(base, {"defence": defence})).layout for defence in defences]
    assert len({(tuple(each.graph.edges), each.attackers) for each in layouts}) == 1


def test_eclipse_lifts_the_rule():
    options = GraphOptions(name="complete", nodes=5)
    with pytest.raises(InputError, match=r"attack\.eclipse"):
        lay_out(options, 0.6, 0.2, "topology", False, 0)
    assert len(lay_out(options, 0.6, 0.2, "topology", True, 0).attackers) == 3


def test_placement_suits_each_kind_of_graph():
    grid = build(GraphOptions(name="grid", nodes=36), 0)
    assert sorted(place(grid, "grid", 4, set(grid))) == [7, 10, 25, 28]
    ring = nx.cycle_graph(9)
    assert place(ring, "ring", 3, set(ring)) == [0, 3, 6]
    assert nx.is_dominating_set(ring, place(ring, "random-regular", 3, set(ring)))
    hubs = nx.Graph([(3, 7), *((3, n) for n in (0, 1, 2, 8)), *((7, n) for n in (4, 5, 6))])
    assert place(hubs, "scale-free", 2, set(hubs)) == [3, 7]


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n",
        "0.000e+00 1.000e+00 0.5\n1.000e+00 2.000e+00 checked\n",
        "\ufeffMy graph\r\n\r\nSource;Target\r\n0;1\r\n;\r\n1;2",
        '# edges\n"0","1"\n1\t2 # last\n2,1\n',
        "0 1 {}\n1.0 2.0 {'weight': 3}\n",
        "\n".join(nx.generate_graphml(nx.path_graph(3))),
        "\n".join(nx.generate_graphml(nx.path_graph("abc", nx.DiGraph))),
    ],
)
def test_graph_files_as_people_save_them(tmp_path, text):
    (tmp_path / "g").write_text(text, newline="")
    graph = build(GraphOptions(name="file", path=tmp_path / "g"), 0)
    assert sorted(map(sorted, graph.edges)) == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no edges"),
        ("0 2\n2 3", "no node 1"),
        ("0 1\n2 3", "not connected"),
        ("0 1\n1 1", "itself"),
        ("0 1\n1 x", "line 2"),
        ("0 1 2\n", "line 1"),
        ("NaN,1\n0,1", "line 1"),
        ("n/a,1,3\n1,2,8\n2,0,9", "line 1"),
        ("0,1,7\n,2,8\n2,0,9", "line 2"),
        ("0 1\n1 \uff12", "line 2"),
        ("-1 0\n0 1", "line 1"),
        ("<graphml", "GraphML"),
    ],
)
def test_bad_graph_files(tmp_path, text, message):
    (tmp_path / "g").write_text(text)
    with pytest.raises(InputError, match=message):
        build(GraphOptions(name="file", path=tmp_path / "g"), 0)


def test_diffusion_matches_a_case_worked_by_hand():
    settings = tiny(
        graph={"name": "complete", "nodes": 2}, attack={"name": "ipm", "attackers": [0]}
    )
    plan = make_plan(load(settings)).describe()
    step = np.array([[0.99, 0.01], [0.35, 0.35]])
    expected = (np.eye(2) + step + step @ step)[:, 0]
    assert [node["exposure"] for node in plan["nodes"]] == pytest.approx(expected)
    assert plan["nodes"][0]["fixed_point"] == pytest.approx(1 / (0.01 - 0.01 * 0.35 / 0.65))
    assert plan["nodes"][1]["bound"] == pytest.approx(0.7 * (1 + 0.7 + 0.49))
    assert plan["diffusion"]["rho_nom"] == pytest.approx(0.49)
    assert plan["diffusion"]["rho_err"] == pytest.approx(
        1.01 * np.linalg.norm([[0.99, 0.01], [0.5, 0.5]], 2)
    )
    assert plan["eclipsed"] == [1]


def test_exposure_falls_with_distance_and_is_zero_under_the_oracle():
    settings = tiny(
        graph={"name": "ring", "nodes": 9}, attack={"name": "ipm", "attackers": [0]}, training={}
    )
    nodes = make_plan(load(settings)).describe()["nodes"][:5]
    assert [node["distance"] for node in nodes] == [0, 1, 2, 3, 4]
    assert sorted(nodes, key=lambda node: -node["exposure"]) == nodes
    clean = make_plan(load(settings, {"defence.name": "oracle"})).describe()["nodes"]
    assert not any(node["exposure"] for node in clean[1:])
