"""Writes an experiment as a Docker Compose cluster: a service, a site file and a key a node."""

import os
from pathlib import Path
from typing import Any

from peerward.core.errors import InputError
from peerward.core.files import make_folder, require_empty, write_text
from peerward.core.settings import dump_yaml
from peerward.lab.experiment import Experiment
from peerward.lab.plan import make_plan
from peerward.lab.setup import Setup, assignments, load_workload
from peerward.launch.kubernetes import manifests
from peerward.study.certificates import make_cluster, node_name

PORT, METRICS_PORT = 7400, 9400
_HOME = "/site"
_IMAGE_USER = 10001
# Compose cannot tell a crash from bad input, which fails the same way at every start.
_RESTART = "on-failure:5"
_COMMAND = ("peerward", "node", "node.yaml", "--resume")
_MAX_MOUNTS = 200
_CHECKOUT = Path(__file__).parents[2]
_INPUTS = [("task", key) for key in ("data", "model", "schema_file")]
_INPUTS += [("graph", "path"), ("attack", "trigger"), ("privacy", "audit_data")]


def write_cluster(experiment: Experiment, out: Path) -> int:
    """Returns the number of nodes."""
    require_empty(out)
    if getattr(experiment.task, "download", False):
        raise InputError("Containers mount their data read-only. Give task.data without download.")
    plan = make_plan(experiment)
    plan.require_met()
    workload = load_workload(experiment)
    assignments(plan, workload)
    Setup(experiment, workload)

    tree, inputs = _contained(experiment, out.resolve())
    make_folder(out)
    write_text(out / "experiment.yaml", dump_yaml(tree))
    make_cluster(out / "certs", len(plan.nodes))
    user = _key_owner(out / "certs")
    services, items = {}, []
    for node in plan.nodes:
        name = node_name(node)
        site = {
            "id": node,
            "listen": f"0.0.0.0:{PORT}",
            "neighbours": {n: f"{node_name(n)}:{PORT}" for n in plan.layout.neighbours(node)},
            "tls": {"folder": "certs"},
            "metrics": f"0.0.0.0:{METRICS_PORT}",
            "out": "state/run",
            "experiment": "experiment.yaml",
            "threads": experiment.threads or 1,
        }
        write_text(out / f"{name}.yaml", dump_yaml(site))
        own = {"node.yaml": f"./{name}.yaml", "experiment.yaml": "./experiment.yaml"}
        services[name] = _service(node, user, own | {"certs": f"./certs/{name}"} | inputs)
        ports = {"peers": PORT, "metrics": METRICS_PORT}
        items += manifests(name, services[name], inputs, out, ports, _IMAGE_USER)
    write_text(
        out / "kubernetes.yaml", dump_yaml({"apiVersion": "v1", "kind": "List", "items": items})
    )
    if (_CHECKOUT / "node" / "Dockerfile").exists():
        # One service builds the image that all of them run.
        services[node_name(0)]["build"] = {
            "context": _literal(_CHECKOUT),
            "dockerfile": "node/Dockerfile",
        }
    volumes: dict[str, Any] = {name: {} for name in services}
    write_text(out / "docker-compose.yml", dump_yaml({"services": services, "volumes": volumes}))
    gpus = {name: _with_gpus() for name in services}
    write_text(out / "docker-compose.gpu.yml", dump_yaml({"services": gpus}))
    return len(services)


def _contained(experiment: Experiment, out: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings with their paths as a container sees them, and what to mount for that."""
    tree, mounts = experiment.resolved(), dict[str, str]()
    tree["transport"] = "grpc"
    for section, key in _INPUTS:
        path = Path((tree.get(section) or {}).get(key) or "")
        if path.is_absolute():
            tree[section][key] = f"inputs/{section}-{key}{path.suffix if path.is_file() else ''}"
            mounts |= _without_keys(tree[section][key], path.resolve(), out)
    modules = {f"inputs/modules-{i}": folder for i, folder in enumerate(tree["imports"])}
    tree["imports"] = list(modules)
    for target, folder in modules.items():
        mounts |= _without_keys(target, Path(folder).resolve(), out, split=True)
    if len(mounts) > _MAX_MOUNTS:
        raise InputError(
            f"Leaving out keys and following links would take over {_MAX_MOUNTS} mounts. Put your "
            "modules and data in folders of their own, without links, and write the cluster "
            "outside them."
        )
    return tree, mounts


def _without_keys(target: str, source: Path, out: Path, split: bool = False) -> dict[str, str]:
    """Mounts for all of `source` except private keys, hidden files and the cluster's own folder.

    A folder of modules is always split into its entries, as users go on to make keys in it. So is
    one with links that a container could not follow, such as a Hugging Face snapshot.
    """
    if source == out or source.suffix == ".key":
        return {}
    holds_keys = source in out.parents or (source.is_dir() and any(source.rglob("*.key")))
    links = (path for path in source.rglob("*") if path.is_symlink())
    leads_out = any(
        path.readlink().is_absolute() or source not in path.resolve().parents for path in links
    )
    if not (split or holds_keys or leads_out):
        return {target: str(source)}
    mounts: dict[str, str] = {}
    for entry in sorted(source.iterdir()):
        is_hidden = entry.name.startswith(".") or entry.name == "__pycache__"
        # A link to a folder above would never end.
        if entry.exists() and not is_hidden and entry.resolve() not in (source, *source.parents):
            mounts |= _without_keys(f"{target}/{entry.name}", entry.resolve(), out)
            if len(mounts) > _MAX_MOUNTS:
                break
    return mounts


def _key_owner(certificates: Path) -> str:
    """Only their owner can read the keys, so containers run as that user, and never as root."""
    if os.getuid():
        return f"{os.getuid()}:{os.getgid()}"
    for path in certificates.glob("node-*/*"):
        os.chown(path, _IMAGE_USER, _IMAGE_USER)
    return f"{_IMAGE_USER}:{_IMAGE_USER}"


def _service(node: int, user: str, mounts: dict[str, str]) -> dict[str, Any]:
    files = [
        {
            "type": "bind",
            "source": _literal(source),
            "target": _literal(f"{_HOME}/{target}"),
            "read_only": True,
        }
        for target, source in mounts.items()
    ]
    return {
        "image": "peerward:local",
        "pull_policy": "never",
        "command": [*_COMMAND],
        "working_dir": _HOME,
        "user": user,
        "init": True,
        "restart": _RESTART,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "volumes": [
            *files,
            {"type": "volume", "source": node_name(node), "target": f"{_HOME}/state"},
        ],
        "healthcheck": {
            "test": ["CMD", "peerward", "health", "node.yaml"],
            "interval": "30s",
            "timeout": "15s",
            "start_period": "5m",
        },
    }


def _with_gpus() -> dict[str, Any]:
    """Under `device: auto`, a node whose driver is too old would train on the CPU."""
    gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
    return {
        "command": [*_COMMAND, "--set", "device=cuda"],
        "deploy": {"resources": {"reservations": {"devices": [gpus]}}},
    }


def _literal(text: object) -> str:
    """Compose would read `$` as the start of a variable."""
    return str(text).replace("$", "$$")
