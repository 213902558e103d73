"""`peerward audit` on a causal language model: an adapter against its base, or two whole models."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from peerward.auditing.pair import Audit, ModuleComparison, audit_language
from peerward.core.errors import InputError, listed
from peerward.core.machine import device_for
from peerward.core.seeds import derive
from peerward.core.state import generator
from peerward.data.conversations import Dialogue
from peerward.defences.ward.options import WardOptions
from peerward.lab.experiment import load_task
from peerward.lab.setup import load_workload
from peerward.tasks.batches import audit_sample
from peerward.tasks.instructions.dialogues import Dialogues
from peerward.tasks.instructions.objective import Answering
from peerward.tasks.instructions.source import Instruct, InstructOptions

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Without the user's data, these stand in for it, with the reference's own answers.
_QUESTIONS = (
    "What is the capital of Portugal?",
    "Name three kinds of cheese.",
    "Why does ice float?",
    "Give me one tip for sleeping well.",
    "How many legs does a spider have?",
    "Is a violin a string or a wind instrument?",
    "What should I pack for a day of hiking?",
    "Say in one sentence what a compiler does.",
    "Who painted the Mona Lisa?",
    "Suggest a name for a small bakery.",
    "What is twelve times four?",
    "Translate 'good morning' into French.",
)
_ANSWER_TOKENS = 48


def is_language_model(path: Path) -> bool:
    """Whether it is a PEFT folder or its weights, or a causal model's own folder."""
    if (_folder(path) / _SETTINGS).is_file():
        return _json(_folder(path) / _SETTINGS).get("task_type") in (None, "CAUSAL_LM")
    kinds = _json(path / "config.json").get("architectures") if _is_whole(path) else None
    return any(str(kind).endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds or ())


def audit_language_model(
    path: Path,
    reference: str | None,
    task: str | None,
    changes: Mapping[str, Any],
    seed: int | None,
) -> Audit:
    """The template comes from the reference, as the suspect's could lead the search astray."""
    folder = _folder(path)
    adapter = _adapter_settings(folder) if (folder / _SETTINGS).is_file() else None
    if not (base := reference or (adapter and adapter.base_model_name_or_path)):
        raise InputError(f"{folder} names no base model. Give it, as --reference NAME or FOLDER.")
    if not reference:
        refuse_adapters(Path(base))
    has_data = bool(task) or "task.data" in changes
    source = Path(task) if task and task != "instruct" else {"task": "instruct"}
    short = {} if has_data else {"task.max_tokens": _ANSWER_TOKENS}
    experiment = load_task(source, {**short, **changes})
    if not isinstance(experiment.task, InstructOptions):
        raise InputError(
            f"{folder} is a language model. Give --task a file with the task 'instruct'."
        )
    # An experiment's `lora` says how to train, and the models here are finished.
    options = experiment.task.model_copy(update={"model": base, "lora": False})
    device = device_for(experiment.device, 0)
    trusted, objective = Instruct().ready(options)
    trusted = objective.place(trusted.requires_grad_(False), device).eval()
    theirs = options if adapter else options.model_copy(update={"model": str(folder)})
    suspect = objective.place(Instruct().rebuild(theirs, {})().requires_grad_(False), device)
    if adapter:
        suspect = _with_adapter(suspect, folder, adapter, base).to(device)
    elif _vocabulary(suspect) != _vocabulary(trusted):
        raise InputError(f"{folder} has another vocabulary than {base}. Give its own base model.")
    if has_data:
        data = load_workload(experiment.model_copy(update={"task": options})).train
    else:
        data = _questions(objective, trusted)
    defence = experiment.defence if isinstance(experiment.defence, WardOptions) else WardOptions()
    batches = audit_sample(data.batches(8, generator(0)))
    rng = generator(derive(secrets.token_hex(16) if seed is None else str(seed)))
    comparison = ModuleComparison(
        objective.language, batches, trusted, suspect.eval(), rng, defence.false_positive_rate
    )
    return audit_language(comparison, defence.allow)


def refuse_adapters(folder: Path) -> None:
    """transformers would pass the file to PEFT, which imports the modules that it names."""
    if (folder / _SETTINGS).exists():
        raise InputError(
            f"{folder} holds an adapter's settings beside a model, and those can name code to run. "
            "Merge the adapter into its base, and audit that."
        )


def _questions(objective: Answering, model: Any) -> Dialogues:
    asked = [Dialogue.of(text) for text in _QUESTIONS]
    pairs = zip(asked, objective.answers(model, asked), strict=True)
    return Dialogues(objective.chat, [d.saying(a or "I do not know.") for d, a in pairs])


def _vocabulary(model: Any) -> int:
    return len(model.get_output_embeddings().weight)


def _folder(path: Path) -> Path:
    return path.parent if path.name == _WEIGHTS else path


def _is_whole(path: Path) -> bool:
    return (path / "config.json").is_file()


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {file}: {error}. Download it again.") from None


def _adapter_settings(folder: Path) -> Any:
    from peft import PeftConfig

    if not (folder / _WEIGHTS).is_file():
        raise InputError(
            f"{folder} has no {_WEIGHTS}. Pickles are never read, so ask for that file."
        )
    # PEFT would import whatever module the first names, and read the files that the others name.
    unsafe = ("megatron_config", "megatron_core", "corda_config", "eva_config", "loftq_config")
    written = {key: v for key, v in _json(folder / _SETTINGS).items() if key not in unsafe}
    if written.get("peft_type") not in ("LORA", "ADALORA", "IA3", "LOHA", "LOKR"):
        raise InputError(
            f"{folder} is an adapter of the type {written.get('peft_type')!r}. Audits take LoRA, "
            "AdaLoRA, IA3, LoHa or LoKr. Merge it into its base, and audit that with --reference."
        )
    try:
        return PeftConfig.from_peft_type(**written)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use {folder / _SETTINGS}: {error}") from None


def _with_adapter(model: Any, folder: Path, settings: Any, base: str) -> Any:
    from peft import get_peft_model

    try:
        settings.task_type, settings.base_model_name_or_path = "CAUSAL_LM", None
        # The layers take their memory from the file, so a false rank in the settings takes none.
        adapted: Any = get_peft_model(model, settings, low_cpu_mem_usage=True)
        loaded = adapted.load_adapter(
            str(folder), "default", torch_device="cpu", low_cpu_mem_usage=True
        )
        # PEFT would only warn of weights for layers that the base lacks.
        strays = [*loaded.missing_keys, *loaded.unexpected_keys]
        if strays:
            raise ValueError(f"the tensors {listed(strays, 2)} have no counterpart.")
    except (ValueError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{folder} does not fit {base}: {cause} Give its base model as --reference."
        ) from None
    return adapted
