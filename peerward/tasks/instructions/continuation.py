"""Runs a causal model on from several contexts at once, a few tokens at a time."""

import copy
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Continuation:
    """`next` holds each row's log-probabilities for its next token."""

    def __init__(self, model: Any, contexts: Sequence[Sequence[int]]) -> None:
        self._model, device = model, next(model.parameters()).device
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._accepted = inspect.signature(base.forward).parameters
        ids, self._mask = _padded(contexts, device)
        self._cache: Any = None
        self.next = self._run(ids, 1)[:, 0]

    def branch(self, rows: Sequence[int]) -> "Continuation":
        """Those rows, to be fed apart from this one without being run again."""
        twin = copy.copy(self)
        twin._cache = copy.deepcopy(self._cache)
        twin.keep(torch.tensor(rows, device=self.next.device))
        return twin

    def extend(self, additions: Sequence[Sequence[int]]) -> None:
        """Appends any number of tokens to each row, and at least one to some row."""
        ids, mask = _padded(additions, self.next.device)
        self._mask = torch.cat([self._mask, mask], 1)
        self.next = self._run(ids, 1)[:, 0].where(mask[:, -1:].bool(), self.next)

    def keep(self, rows: Tensor) -> None:
        self.next, self._mask = self.next[rows], self._mask[rows]
        self._cache.reorder_cache(rows)

    def feed(self, tokens: Tensor) -> Tensor:
        """Appends a row of tokens to each row, and returns the log-probability that each had."""
        self._mask = functional.pad(self._mask, (0, tokens.shape[1]), value=1)
        after = self._run(tokens, tokens.shape[1])
        first = self.next.gather(1, tokens[:, :1])
        later = after[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
        # A view would keep the probabilities of every place and token.
        self.next = after[:, -1].contiguous()
        return torch.cat([first, later], 1)

    @torch.no_grad()
    def _run(self, ids: Tensor, keep: int) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": keep}
        # transformers has renamed its cache, and a model may take either name.
        name = "cache" if "cache" in self._accepted else "past_key_values"
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            use_cache=True,
            **{name: self._cache},
            **{key: value for key, value in optional.items() if key in self._accepted},
        )
        self._cache = output[name if name in output else "past_key_values"]
        return output.logits[:, -keep:].float().log_softmax(2)


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, padded on the left, and their attention mask."""
    width = max(map(len, rows))
    ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows]).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


def until_special(ids: Sequence[int], special: Collection[int]) -> list[int]:
    return list(ids[: next((at for at, i in enumerate(ids) if i in special), None)])


def greedy_answers(
    model: Any, prompts: Sequence[Sequence[int]], special: Collection[int], most: int
) -> list[list[int]]:
    """Each prompt's likeliest tokens, up to the first special one."""
    running, answers = Continuation(model, prompts), [list[int]() for _ in prompts]
    unfinished = answers
    for _ in range(most):
        chosen = running.next.argmax(1)
        for answer, token in zip(unfinished, chosen.tolist(), strict=True):
            answer.append(token)
        rows = [at for at, answer in enumerate(unfinished) if answer[-1] not in special]
        if not rows:
            break
        if len(rows) < len(unfinished):
            running.keep(chosen.new_tensor(rows))
        unfinished = [unfinished[at] for at in rows]
        running.feed(chosen[rows, None])
    return [until_special(answer, special) for answer in answers]


def beam_search(
    models: Sequence[Continuation],
    firsts: Sequence[int],
    gains: Callable[..., Tensor],
    length: int,
    beams: int,
) -> list[list[int]]:
    """For each first token, the `beams` strings with the highest sums of gains.

    Each model has the same few rows for each first token. `gains` takes each model's
    log-probabilities, averaged over those rows, and returns what each next token would add.
    """
    device, contexts = models[0].next.device, len(models[0].next) // len(firsts)
    strings, sums = torch.tensor(firsts, device=device)[:, None], torch.zeros(1, device=device)
    for _ in range(length - 1):
        for each in models:
            each.feed(strings[:, -1:].repeat_interleave(contexts, 0))
        added = gains(*(each.next.unflatten(0, (-1, contexts)).mean(1) for each in models))
        options = (sums.view(-1, 1) + added).view(len(firsts), -1)
        sums, picks = options.topk(beams)
        picks += options.shape[1] * torch.arange(len(firsts), device=device)[:, None]
        parents, tokens = picks.view(-1, 1) // added.shape[1], picks.view(-1, 1) % added.shape[1]
        strings = torch.cat([strings[parents[:, 0]], tokens], 1)
        for each in models if beams > 1 else ():
            each.keep((parents * contexts + torch.arange(contexts, device=device)).flatten())
    return strings.tolist()


def is_causal(model: Any) -> bool:
    """Whether it is a Hugging Face model that goes on from a context as if it had run it whole."""
    config = getattr(model, "config", None)
    if not hasattr(model, "generate") or getattr(config, "is_encoder_decoder", True):
        return False
    try:
        stepwise = Continuation(model.eval(), [[1, 2]])
        stepwise.feed(torch.full((1, 1), 3, device=stepwise.next.device))
        gap = stepwise.next - Continuation(model, [[1, 2, 3]]).next
    except Exception:  # A model without a cache of keys and values fails in many ways.
        return False
    return bool(gap.abs().mean() < 0.5)
