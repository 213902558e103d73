"""`peerward audit`: tests a saved model against a reference, or ranks several."""

import math
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.harm import Harm
from peerward.auditing.detectors.triggers.detector import Triggers
from peerward.auditing.pair import Audit, audit_classifier
from peerward.auditing.run import Report, audit
from peerward.core.blocks import central_row, gram, squared_distances
from peerward.core.errors import InputError, listed
from peerward.core.machine import device_for
from peerward.core.randomness import seeded
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.defences.mab.scores import anomalies, probe_scores
from peerward.lab.experiment import load_task, read_tree
from peerward.lab.saved_adapters import refuse_adapters
from peerward.lab.setup import load_workload
from peerward.runs.stored import CONFIG, MODEL
from peerward.tasks.base import Samples, Workload
from peerward.tasks.batches import audit_sample
from peerward.tasks.text.source import saved_classifier, without_data
from peerward.tasks.working_models import WorkingModels

_SAMPLES = 2000


def audit_models(
    paths: list[Path], task: str | None, changes: Mapping[str, Any], seed: int | None
) -> list[dict[str, Any]]:
    """The most suspect first: those with a finding, then by z plus score."""
    paths = list(dict.fromkeys(model for path in paths for model in _models_in(path)))
    models, data = _models_and_data(paths[0], task, changes)
    secret = secrets.token_hex(16) if seed is None else str(seed)
    states, scores = {}, {}
    for number, path in enumerate(paths):
        _load_into(models, path)
        scores[number] = probe_scores(models.task, models.model.eval(), data, derive(secret))
        states[number] = models.schema.read(models.model).vector
    faults = {number: models.schema.fault(state) for number, state in states.items()}
    sound = {number: state for number, state in states.items() if not faults[number]}
    reports = _against_the_middle(models, data, sound, secret)
    z, rows = anomalies(scores), list[dict[str, Any]]()
    for number, path in enumerate(paths):
        report = reports.get(number, Report({}))
        highest = max(report.values.values(), default=math.nan)
        numbers = {**scores[number], "z": z[number], "score": highest}
        finite = {key: value if math.isfinite(value) else None for key, value in numbers.items()}
        rows.append({"model": str(path), **finite, "finding": faults[number] or report.finding})
    order = sorted(z, key=lambda n: (not rows[n]["finding"], -z[n] - (rows[n]["score"] or 0)))
    return [{"rank": rank, **rows[number]} for rank, number in enumerate(order, 1)]


def audit_against(
    path: Path, reference: Path, task: str | None, changes: Mapping[str, Any], seed: int | None
) -> Audit:
    """The task is looked for beside the reference, as a suspect's own could choose the data."""
    paths = []
    for given in (path, reference):
        if len(found := _models_in(given)) > 1:
            raise InputError(f"{given} holds {len(found)} models. Name one, such as {found[0]}.")
        paths += found
    if task is None and paths[1].is_dir():
        raise InputError("An audit needs your data. Give --task FILE, an experiment that names it.")
    (models, data), states = _models_and_data(paths[1], task, changes, whole=True), []
    for each in paths:
        _load_into(models, each)
        states.append(models.schema.read(models.model).vector)
    rng = generator(derive(secrets.token_hex(16) if seed is None else str(seed)))
    with seeded(0, models.device), models.auditing():
        return audit_classifier(Comparison(models, data, states[1], {0: states[0]}, rng))


def _models_and_data(
    path: Path, task: str | None, changes: Mapping[str, Any], whole: bool = False
) -> tuple[WorkingModels, Samples]:
    """With `whole`, frozen weights are part of the state too, since a suspect may differ in any."""
    workload, setting = _task_for(path, task, changes)
    if workload.task is None:
        reason = workload.objective.why_no_classifier
        raise InputError(f"`audit` compares classifiers, and {reason}.")
    device = device_for(setting, 0)
    with seeded(0, device):
        model = workload.build_model().to(device)
        models = WorkingModels(model.requires_grad_() if whole else model, workload.objective)
        train = workload.train
        if whole and train.size:
            # The data may be sorted by class.
            train = train[torch.randperm(train.size)[:_SAMPLES]]
        data = models.audit_data(audit_sample(train[:_SAMPLES].batches(_SAMPLES // 16)))
    assert isinstance(data, Samples)
    return models, data


def _against_the_middle(
    models: WorkingModels, data: Samples, states: dict[int, Tensor], secret: str
) -> dict[int, Report]:
    """Audits the models with the one that is nearest to all the others as the reference."""
    if len(states) < 3:
        return {}
    rows = list(states.values())
    spread = (squared_distances(gram(rows, central_row(rows))) ** 0.5).sum(axis=1)
    middle = list(states)[int(spread.argmin())]
    others = {number: state for number, state in states.items() if number != middle}
    comparison = Comparison(models, data, states[middle], others, generator(derive(secret)))
    with seeded(0, models.device), models.auditing():
        return audit(comparison, [Harm(), Triggers()])


def _models_in(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file() or (path / "config.json").exists():
        refuse_adapters(path)
        return [path]
    found = [*sorted(path.glob("*.safetensors")), *path.glob(f"nodes/*/{MODEL}")]
    found = [file for file in found if not file.name.startswith("checkpoint")]
    if not found:
        raise InputError(
            f"{path} is not a run folder, a Hugging Face folder or one of safetensors."
        )
    return sorted(found, key=lambda file: (len(str(file)), str(file)))


def _task_for(model: Path, task: str | None, changes: Mapping[str, Any]) -> tuple[Workload, str]:
    run = next((each for each in model.absolute().parents[:3] if (each / CONFIG).exists()), None)
    source: Path | dict[str, Any]
    if task:
        source = Path(task) if Path(task).suffix in (".yaml", ".yml") else {"task": task}
    elif model.is_dir():
        return without_data(model), "auto"
    elif run:
        source = _settings_that_run_no_code(run / CONFIG)
    else:
        raise InputError(f"Say what {model} is a model of, with --task NAME or --task FILE.")
    experiment = load_task(
        source, {**({"task.model": str(model)} if model.is_dir() else {}), **changes}
    )
    return load_workload(experiment, run), experiment.device


def _settings_that_run_no_code(file: Path) -> dict[str, Any]:
    """Whoever made the folder wrote this file. Its rule, attack and imports could name any
    module."""
    tree = read_tree(file)
    task = tree.get("task")
    if not isinstance(task, dict) or ":" in str(task.get("name")):
        raise InputError(
            f"{file} names no built-in task, and an audit runs no code that a folder names. If you "
            f"trust it, say so with --task {file}. Or give --task a file of your own."
        )
    # Nor may it have anything downloaded to a place of its choice.
    task = {key: value for key, value in task.items() if key != "download"}
    refuse_adapters(Path(str(task.get("model", file))))
    kept = {key: tree[key] for key in ("format", "training", "device") if key in tree}
    return kept | {"task": task}


def _load_into(models: WorkingModels, path: Path) -> None:
    try:
        tensors = saved_classifier(path).state_dict() if path.is_dir() else load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a safetensors file ({error}). Pickles are never read."
        ) from None
    wanted = {name: tensor.shape for name, tensor in models.model.state_dict().items()}
    given = {name: tensor.shape for name, tensor in tensors.items()}
    if differing := sorted(name for name in wanted | given if wanted.get(name) != given.get(name)):
        raise InputError(
            f"{path} does not fit the task's model, at {listed(differing, 4)}. Check --task."
        )
    with torch.no_grad():
        models.model.load_state_dict(tensors)
