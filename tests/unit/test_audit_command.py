"""`peerward audit` on the models of a run."""

import json

from support import tiny

import peerward


def test_audit_ranks_a_backdoored_model_first(cli, tmp_path, no_reports):
    settings = tiny(
        task="digits",
        graph={"name": "ring", "nodes": 5},
        defence="oracle",
        attack={"name": "patch-fusion", "attackers": [2], "train_value": 2},
        training={"rounds": 3, "epochs": 3},
    )
    peerward.run(settings, tmp_path)
    status, output, _ = cli("audit", tmp_path, "--json", "--seed", 0)
    first, *others = json.loads(output)
    assert status == 0 and "nodes/2/" in first["model"] and first["finding"]
    assert [row["finding"] for row in others] == [""] * 4
    (tmp_path / "pickled.safetensors").write_bytes(b"\x80\x04K\x01.")
    assert cli("audit", tmp_path / "pickled.safetensors")[0] == 2
    assert (
        "does not fit"
        in cli("audit", tmp_path / "nodes/0/model.safetensors", "--task", "plugins:blobs")[2]
    )
