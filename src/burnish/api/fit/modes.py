"""Which parts of a user's model train, and which stay in eval mode."""

from collections.abc import Iterator

from torch import nn

from burnish import console
from burnish.readers.names import counted


class Modes:
    """Parts that the user put in eval mode stay there. A model that is wholly in it was only loaded or measured."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: dict[str, nn.Module] = {}
        self._as_left: list[bool] = []
        self._notice_changes()

    def train(self) -> None:
        self._notice_changes()
        self._model.train()  # an override of it may do more than set flags
        for module in self._kept.values():
            module.training = False
        self._as_left = self._flags()

    def _notice_changes(self) -> None:
        flags = self._flags()
        if flags == self._as_left or not any(flags):
            return
        loaded = set(_as_loaded(self._model))
        kept = {name: part for name, part in self._model.named_modules() if not part.training and part not in loaded}
        if kept and kept != self._kept:
            first, *others = kept
            more = f" and {counted(len(others), 'other module')}" if others else ""
            console.say(f"Left in eval mode, as found: model{'.' * bool(first)}{first}{more}.")
        self._kept = kept

    def _flags(self) -> list[bool]:
        return [module.training for module in self._model.modules()]


def _as_loaded(module: nn.Module, is_within_one: bool = False) -> Iterator[nn.Module]:
    """The parts of models of transformers that are in eval mode, as `from_pretrained` gives them, and not frozen."""
    if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):  # importing it takes seconds
        is_frozen = not any(param.requires_grad for param in module.parameters())
        if is_frozen or (module.training and not is_within_one):
            return
        is_within_one = True
    if is_within_one:
        yield module
    for child in module.children():
        yield from _as_loaded(child, is_within_one)
