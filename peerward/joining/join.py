"""`peerward.join`: checks a script's model, loss and site, and then starts its peer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from peerward.core.errors import InputError
from peerward.joining import loop_state
from peerward.joining.job_site import JobSite, RankGenerators
from peerward.joining.ranks import Job
from peerward.joining.script import Script
from peerward.joining.script_peer import ScriptPeer
from peerward.joining.settings import Settings, SiteArgument, read_settings
from peerward.joining.wrappers import is_sharded, require_one_site, unwrap
from peerward.net.rendezvous import Ranks
from peerward.peer.public import Peer
from peerward.privacy.models import refuse_own_engine, refuse_scalers
from peerward.privacy.script import check_script


def join(
    model: nn.Module,
    site: SiteArgument = None,
    *,
    audit: Any = None,
    loss: Callable[[nn.Module, Any], Tensor] | None = None,
    logits: Callable[[nn.Module, Any], Any] | Literal[False] | None = None,
    keep: Any = (),
    tokenizer: Any = None,
    local: Sequence[str] | str | None = None,
) -> Peer:
    """Makes `model` a peer. Use the result in a `with` block, and call `sync()` once a round.

    `site` is a site file, a study file or a dict of a site's keys.
    `audit` is batches of this node's own data, and
    `loss(model, batch)` returns a scalar. `logits(model, batch)` turns on the checks for backdoors
    where they cannot be inferred, and `logits=False` says that the model is no classifier. `keep`
    lists objects to checkpoint with the model, such as the optimiser. `local` has glob patterns
    for the tensors that stay at this site. Raises InputError, before any training, for whatever
    cannot work.
    """
    ranks = Ranks.find()
    settings = read_settings(site, ranked=ranks is not None, local=local)
    script_of = partial(
        Script, settings=settings, audit=audit, loss=loss, logits=logits, tokenizer=tokenizer
    )
    if is_sharded(model):
        return _join_shards(getattr(model, "_orig_mod", model), ranks, settings, keep, script_of)
    model, distributed = unwrap(model)
    if distributed:
        require_one_site(settings.id)
    if settings.privacy:
        refuse_scalers(keep)
        is_job = ranks is not None and ranks.world > 1 and settings.id is not None
        check_script(settings.privacy, model, audit is not None, is_job)
    elif settings.rule.audits != "none":
        refuse_own_engine(model)
    script = script_of(model, keep=keep)
    peer: Peer
    with ExitStack() as on_failure:
        if ranks is None or (ranks.world == 1 and settings.id is not None):
            peer = script.as_site(on_failure)
        elif settings.id is None:
            peer = script.as_rank(Job(ranks, settings.network.startup), on_failure)
        else:
            peer = script.as_job_site(Job(ranks, settings.network.startup), on_failure)
        on_failure.pop_all()
    return peer


def _join_shards(
    model: nn.Module,
    ranks: Ranks | None,
    settings: Settings,
    keep: Any,
    script_of: partial[Script],
) -> JobSite:
    """Rank 0's peer gets a whole copy of the model, in host memory."""
    from peerward.joining.sharded.shards import Shards

    if ranks is None:
        raise InputError("A model under FSDP needs torchrun's variables. Start it with torchrun.")
    require_one_site(settings.id)
    if settings.privacy:
        raise InputError("A model under FSDP cannot train under 'privacy'. Use one process.")
    objects, own_generators = loop_state.kept_objects(keep)
    job, of_all_ranks = Job(ranks, settings.network.startup), RankGenerators()
    with ExitStack() as on_failure:
        shards = Shards(job, model, objects)

        def start() -> ScriptPeer | None:
            if shards.whole is None:
                return None
            return script_of(unwrap(shards.whole)[0], keep=shards.kept).as_site(
                on_failure, of_all_ranks
            )

        peer = job.together(start)
        audit = script_of.keywords["audit"]
        generators = loop_state.generators_of(shards.device, audit, own_generators)
        site = JobSite(job, peer, shards, generators, of_all_ranks, bool(settings.closing_rounds))
        on_failure.pop_all()
    return site
