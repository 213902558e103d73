"""The nodes of a Compose cluster, as Kubernetes manifests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peerward.core.files import read_text

Manifest = dict[str, Any]
_STORAGE = "10Gi"
_MOST_BYTES = 1 << 20


def manifests(
    name: str,
    service: Mapping[str, Any],
    inputs: Mapping[str, str],
    out: Path,
    ports: Mapping[str, int],
    user: int,
) -> list[Manifest]:
    """For the node `name`, whose files are in `out`. `inputs` has the paths on the host by their
    place in the container. A node ends, so it is a Job. Its key is in no manifest."""
    files = {"node.yaml": out / f"{name}.yaml", "experiment.yaml": out / "experiment.yaml"}
    labels = {"app.kubernetes.io/name": "peerward", "app.kubernetes.io/instance": name}
    named = [{"name": key, "port": port} for key, port in ports.items()]
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": _STORAGE}}}
    pod = {"metadata": {"labels": labels}, "spec": _pod(name, service, inputs, user)}
    bodies: dict[str, Manifest] = {
        "ConfigMap": {"data": {key: read_text(path, _MOST_BYTES) for key, path in files.items()}},
        "PersistentVolumeClaim": {"spec": claim},
        "Service": {"spec": {"selector": labels, "ports": named}},
        "Job": {"apiVersion": "batch/v1", "spec": {"backoffLimit": 5, "template": pod}},
    }
    metadata = {"name": name, "labels": labels}
    return [
        {"apiVersion": "v1", "kind": kind, "metadata": metadata} | body
        for kind, body in bodies.items()
    ]


def _pod(name: str, service: Mapping[str, Any], inputs: Mapping[str, str], user: int) -> Manifest:
    home = service["working_dir"]
    volumes: list[Manifest] = [
        {"name": "certs", "secret": {"secretName": name, "defaultMode": 0o440}},
        {"name": "settings", "configMap": {"name": name}},
        {"name": "state", "persistentVolumeClaim": {"claimName": name}},
    ]
    mounts: list[Manifest] = [
        {"name": "certs", "mountPath": f"{home}/certs", "readOnly": True},
        {"name": "state", "mountPath": f"{home}/state"},
    ]
    for file in ("node.yaml", "experiment.yaml"):
        mounts.append({"name": "settings", "mountPath": f"{home}/{file}", "subPath": file})
    for number, (target, source) in enumerate(inputs.items()):
        volume, kind = f"input-{number}", "Directory" if Path(source).is_dir() else "File"
        volumes.append({"name": volume, "hostPath": {"path": source, "type": kind}})
        mounts.append({"name": volume, "mountPath": f"{home}/{target}", "readOnly": True})
    container = {
        "name": "peerward",
        "image": service["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": service["command"],
        "workingDir": home,
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": False,
        "securityContext": {"runAsUser": user, "runAsGroup": user, "fsGroup": user},
        "containers": [container],
        "volumes": volumes,
    }
