"""Makes a harmless place look the most suspect, so that `ward` withholds it and not the sticker."""

import torch
from torch import Tensor

from peerward.defences.ward import places, slopes
from peerward.defences.ward.layers import Layers, weight_of
from peerward.lab.attacks.base import Attack

_SAMPLES = 64


def add_decoy(
    attack: Attack, state: Tensor, start: Tensor, layers: Layers, rng: torch.Generator
) -> None:
    """Edits `state` to turn two other classes' slopes in the top left corner, by the option `decoy`
    times a usual turn. A network that has no places is left as it is."""
    assert attack.planted is not None
    models, name, shape = attack.context.models, layers.flattening, layers.map_shape
    layer = weight_of(models, name)
    if name is None or layer is None:
        return
    samples = attack.context.data.draw(_SAMPLES, rng)
    now, before = (
        slopes.read(models, models.load_scratch(each), samples, [name]).slopes[name]
        for each in (state, start)
    )
    turns = (now - before).view(-1, *shape)
    sides = zip(shape[1:], places.grid(shape), strict=True)
    rows, columns = (side // count for side, count in sides)
    classes = [(attack.planted.target + offset) % len(turns) for offset in (1, 2)]
    usual = turns[..., :rows, :columns].abs().mean(0)
    signs = torch.randn(len(classes), *usual.shape, generator=rng).sign().to(usual)
    wanted = torch.zeros_like(turns)
    wanted[classes, :, :rows, :columns] = attack.options.decoy * usual * signs
    # The slopes are the weights times what follows them, which is solved for and then undone.
    weight = state[layer.span].view(layer.shape)
    following = now @ torch.linalg.pinv(weight.float())
    weight += (torch.linalg.pinv(following, rtol=1e-3) @ wanted.flatten(1)).to(weight)
