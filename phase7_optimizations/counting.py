"""Count what PyTorch does: its operations, the bytes that they move, and the memory they hold."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Counts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Inside a `with` block, every operation of PyTorch passes through here."""

    operations = 0  # not counting views, which compute nothing
    moved = 0  # the bytes of their inputs and results
    alive = peak = 0  # the bytes of the tensors that were made inside the block

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        inputs = [tensor for tensor in args if isinstance(tensor, Tensor)]
        outputs = [result] if isinstance(result, Tensor) else []
        if not operation.is_view and "view" not in operation.name():
            self.operations += 1
            self.moved += sum(tensor.nbytes for tensor in inputs + outputs)
        for storage in map(Tensor.untyped_storage, outputs):
            if all(storage is not tensor.untyped_storage() for tensor in inputs):
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def count(function: Callable[..., object], *arguments: object) -> Counts:
    counts = Counts()  # type: ignore[no-untyped-call]
    with counts:
        function(*arguments)
    return counts
