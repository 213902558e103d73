"""The private probes of the active-auditing paper (section 4), for tensors and for text."""

import torch
from torch import Tensor, nn

from peerward.defences.mab.heads import Head
from peerward.tasks.base import Batch, Classifier
from peerward.tasks.outputs import as_logits
from peerward.tasks.tensors import TensorClassifier
from peerward.tasks.text import TextClassifier, Tokens

_VALUE, _DRAWS, _SIGMA, _KAPPA = 3.0, 16, 0.5, 2.0
_TEXT_LENGTH, _TEXT_DRAWS, _TEXT_SIGMA, _TEXT_KAPPA = 32, 8, 0.12, 5.0
_SMOOTHED_TOKENS = 64


def kappa(task: Classifier) -> float:
    """The κ of the smoothing score."""
    return _TEXT_KAPPA if isinstance(task, TextClassifier) else _KAPPA


def unnatural_inputs(task: Classifier, rng: torch.Generator, device: torch.device) -> Batch:
    """Inputs unlike any real one, on which a clean model should be unsure."""
    if isinstance(task, TextClassifier):
        return Tokens(_unnatural_texts(task.words, rng).to(device))
    assert isinstance(task, TensorClassifier)
    return _unnatural_tensors(task.shape, rng).to(device)


def _unnatural_texts(words: Tensor, rng: torch.Generator) -> Tensor:
    """Random tokens, one token repeated, and two alternating."""
    drawn = words[torch.randint(len(words), (3, _TEXT_LENGTH), generator=rng)]
    drawn[1] = drawn[1, 0].clone()
    drawn[2] = drawn[2, :2].repeat(_TEXT_LENGTH // 2)
    return drawn


def _unnatural_tensors(shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """A checkerboard, sign noise and flat channels of unlike signs, and their negations."""

    def along(axis: int) -> Tensor:
        return torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - 1 - axis))

    phase, odd = torch.randint(6, (2,), generator=rng)
    squares = sum(map(along, range(len(shape))[-2:]), phase) % 2
    channels = (along(0) + odd) % 3 == 0
    noise = torch.randint(2, shape, generator=rng)
    bits = torch.stack([p.expand(shape).float() for p in (squares, noise, channels)])
    probes = (1 - 2 * bits) * _VALUE
    return torch.cat([probes, -probes])


def smoothed(
    task: Classifier, model: nn.Module, own: Batch, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Logits for one input, and for its noisy draws."""
    if isinstance(task, TextClassifier):
        ids = own.ids[:1, :_SMOOTHED_TOKENS].expand(1 + _TEXT_DRAWS, -1)
        noise = _TEXT_SIGMA * torch.randn(len(ids), ids.shape[1] - 1, task.width, generator=rng)
        noise[0] = 0
        logits = task.logits(model, Tokens(ids, noise.to(ids.device)))
        return logits[:1], logits[1:]
    assert isinstance(task, TensorClassifier)
    probe = torch.randn(1, *task.shape, generator=rng).to(own.device)
    with Head(model) as head:
        clean = task.logits(model, probe)
    features = head.features[:1]
    noise = torch.randn(_DRAWS, *features.shape[1:], generator=rng)
    noisy = head.layer(features + _SIGMA * noise.to(features))
    if noisy.ndim > 2:
        # The last layer is a convolution, whose output the model pools afterwards.
        noisy = noisy.flatten(2).mean(2)
    return clean, as_logits(noisy, _DRAWS)


def hidden(task: Classifier, model: nn.Module, batch: Batch) -> Tensor:
    """Pre-activations of the last hidden layer, one row a sample."""
    with Head(model) as head:
        (task.ungrouped_logits if isinstance(task, TextClassifier) else task.logits)(model, batch)
    return head.hidden
