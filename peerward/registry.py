"""Names of tasks, rules and attacks, and where each one lives."""

from importlib import import_module
from typing import Any

from peerward.errors import InputError, unknown

BUILT_IN = {
    "task": {
        "digits": "tasks.image_sets:Digits",
        "gtsrb": "tasks.image_sets:Gtsrb",
        "cifar10": "tasks.image_sets:Cifar10",
        "cifar100": "tasks.image_sets:Cifar100",
        "femnist": "tasks.image_sets:Femnist",
        "images": "tasks.image_sets:ImageSet",
        "pubmed": "tasks.text_sets:Pubmed",
        "text": "tasks.text_sets:TextSet",
    },
    "defence": {
        "ward": "rules.ward:Ward",
        "mab": "rules.mab:Mab",
        "mean": "rules.average:Mean",
        "oracle": "rules.average:Oracle",
        "alone": "rules.average:Alone",
        "median": "rules.coordinate:Median",
        "trimmed-mean": "rules.coordinate:TrimmedMean",
        "delayed-momentum": "rules.coordinate:DelayedMomentum",
        "krum": "rules.krum:Krum",
        "multi-krum": "rules.krum:MultiKrum",
        "bulyan": "rules.krum:Bulyan",
        "cos-l2": "rules.angular:CosL2",
        "flame": "rules.angular:Flame",
        "fltrust": "rules.angular:FlTrust",
        "geometric-median": "rules.radial:GeometricMedian",
        "centered-clipping": "rules.radial:CenteredClipping",
        "balance": "rules.radial:Balance",
        "swb": "rules.swb:Swb",
        "swb-dm": "rules.swb:SwbDm",
    },
    "attack": {
        "none": "attacks.base:Attack",
        "patch": "attacks.backdoors:Patch",
        "blend": "attacks.backdoors:Blend",
        "needle": "attacks.backdoors:Needle",
        "one-class": "attacks.backdoors:OneClass",
        "phrase": "attacks.backdoors:Phrase",
        "patch-fusion": "attacks.fusion:PatchFusion",
        "embedding-fusion": "attacks.fusion:EmbeddingFusion",
        "evader": "attacks.adaptive:Evader",
        "framer": "attacks.adaptive:Framer",
        "label-flip": "attacks.byzantine:LabelFlip",
        "sign-flip": "attacks.byzantine:SignFlip",
        "gaussian": "attacks.byzantine:Gaussian",
        "alie": "attacks.byzantine:Alie",
        "ipm": "attacks.byzantine:Ipm",
        "stale-bomb": "attacks.byzantine:StaleBomb",
    },
}


def find(kind: str, name: str) -> Any:
    """The built-in of this name, or the user's own object given as `module:name`."""
    if ":" not in name:
        if name not in BUILT_IN[kind]:
            raise unknown(f"{kind}.name", name, BUILT_IN[kind])
        home, _, attribute = BUILT_IN[kind][name].partition(":")
        return getattr(import_module(f"peerward.{home}"), attribute)
    home, _, attribute = name.partition(":")
    try:
        module = import_module(home)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import '{home}' for {kind}.name: {error}. "
            "Put the module beside the experiment file, or install it."
        ) from None
    if not hasattr(module, attribute):
        raise unknown(f"name in {home}:", attribute, (n for n in vars(module) if n[0] != "_"))
    return getattr(module, attribute)
