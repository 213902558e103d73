"""The tensors that a model joined with, which it must keep."""

from torch import nn

from peerward.core.errors import InputError, listed


class Layout:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layout = _layout_of(model)
        self._frozen = [name for name, p in model.named_parameters() if not p.requires_grad]

    def require_unchanged(self) -> None:
        """Raises if the model no longer has the tensors that it joined with."""
        before, now = self._layout, _layout_of(self._model)
        changes = [
            f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
            for name in before | now
            if before.get(name) != now.get(name)
        ]
        if changes:
            raise InputError(
                f"The model has changed since join: {listed(changes, 2)}. Its neighbours hold the "
                "tensors that it joined with. Make such a change before join, or after the peer "
                "has closed."
            )
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        if thawed := [name for name in self._frozen if parameters[name].requires_grad]:
            raise InputError(
                f"{listed(thawed, 3)} was frozen at join and trains now, so it would not be "
                "shared. Call join with it unfrozen, and freeze it afterwards."
            )


def _layout_of(model: nn.Module) -> dict[str, str]:
    return {
        name: f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} on {tensor.device}"
        for name, tensor in model.state_dict().items()
    }
