"""Names of tasks, rules and attacks, and where each one lives."""

from importlib import import_module
from typing import Any

from peerward.core.errors import InputError, unknown

BUILT_IN = {
    "task": {
        "digits": "tasks.pictures.source:Digits",
        "gtsrb": "tasks.pictures.source:Gtsrb",
        "cifar10": "tasks.pictures.source:Cifar10",
        "cifar100": "tasks.pictures.source:Cifar100",
        "femnist": "tasks.pictures.source:Femnist",
        "images": "tasks.pictures.source:ImageSet",
        "pubmed": "tasks.text.source:Pubmed",
        "text": "tasks.text.source:TextSet",
        "table": "tasks.tables.source:TableSource",
        "instruct": "tasks.instructions.source:Instruct",
        "dolly": "tasks.instructions.source:Instruct",
    },
    "defence": {
        "ward": "defences.ward.rule:Ward",
        "mab": "defences.mab.rule:Mab",
        "mean": "defences.classic.average:Mean",
        "oracle": "defences.classic.average:Oracle",
        "alone": "defences.classic.average:Alone",
        "median": "defences.classic.coordinate:Median",
        "trimmed-mean": "defences.classic.coordinate:TrimmedMean",
        "delayed-momentum": "defences.classic.coordinate:DelayedMomentum",
        "krum": "defences.classic.krum:Krum",
        "multi-krum": "defences.classic.krum:MultiKrum",
        "bulyan": "defences.classic.krum:Bulyan",
        "cos-l2": "defences.classic.angular:CosL2",
        "flame": "defences.classic.angular:Flame",
        "fltrust": "defences.classic.angular:FlTrust",
        "geometric-median": "defences.classic.radial:GeometricMedian",
        "centered-clipping": "defences.classic.radial:CenteredClipping",
        "balance": "defences.classic.radial:Balance",
        "swb": "defences.classic.swb:Swb",
        "swb-dm": "defences.classic.swb:SwbDm",
    },
    "attack": {
        "none": "lab.attacks.base:Attack",
        "patch": "lab.attacks.backdoors:Patch",
        "poison": "lab.attacks.poison:UserPoison",
        "blend": "lab.attacks.backdoors:Blend",
        "needle": "lab.attacks.backdoors:Needle",
        "one-class": "lab.attacks.backdoors:OneClass",
        "phrase": "lab.attacks.backdoors:Phrase",
        "payload": "lab.attacks.payload:Payload",
        "hidden-payload": "lab.attacks.payload:HiddenPayload",
        "stock-sentence": "lab.attacks.payload:StockSentence",
        "warp": "lab.attacks.whole_input:Warp",
        "stripes": "lab.attacks.whole_input:Stripes",
        "tint": "lab.attacks.whole_input:Tint",
        "posterise": "lab.attacks.whole_input:Posterise",
        "columns": "lab.attacks.whole_input:Columns",
        "dba": "lab.attacks.durable:Split",
        "neurotoxin": "lab.attacks.durable:Neurotoxin",
        "edge-case": "lab.attacks.durable:EdgeCase",
        "a3fl": "lab.attacks.optimised:A3fl",
        "iba": "lab.attacks.optimised:Iba",
        "patch-fusion": "lab.attacks.fusion:PatchFusion",
        "embedding-fusion": "lab.attacks.fusion:EmbeddingFusion",
        "evader": "lab.attacks.adaptive:Evader",
        "poison-evader": "lab.attacks.adaptive:PoisonEvader",
        "label-flip": "lab.attacks.byzantine:LabelFlip",
        "sign-flip": "lab.attacks.byzantine:SignFlip",
        "gaussian": "lab.attacks.byzantine:Gaussian",
        "alie": "lab.attacks.byzantine:Alie",
        "ipm": "lab.attacks.byzantine:Ipm",
        "stale-bomb": "lab.attacks.byzantine:StaleBomb",
        "logit-shift": "lab.attacks.byzantine:LogitShift",
        "free-rider": "lab.attacks.byzantine:FreeRider",
    },
}
# Earlier releases had these. A user's file may not, and a run folder that has them still opens.
REMOVED_WARD_KEYS = ("strictness", "trigger_size", "search_share", "vaccine_share")


def find(kind: str, name: str, key: str = "") -> Any:
    """The built-in of this name, or the user's own object given as `module:name`."""
    if ":" not in name:
        if (kind, name) == ("attack", "framer"):
            raise InputError(
                "The attack 'framer' is gone, as nodes no longer pass on triggers. Use 'patch', "
                "which plants the same backdoor."
            )
        if name not in BUILT_IN[kind]:
            raise unknown(f"{kind}.name", name, BUILT_IN[kind])
        home, _, attribute = BUILT_IN[kind][name].partition(":")
        return getattr(import_module(f"peerward.{home}"), attribute)
    home, _, attribute = name.partition(":")
    try:
        module = import_module(home)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import '{home}' for {key or kind + '.name'}: {error}. "
            "Put the module beside the experiment file, or install it."
        ) from None
    if not hasattr(module, attribute):
        raise unknown(f"name in {home}:", attribute, (n for n in vars(module) if n[0] != "_"))
    return getattr(module, attribute)
