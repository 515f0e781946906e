"""One call of a module, recorded so that it can run again exactly as it did."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from revformer.reversible.replay.arguments import Arguments
from revformer.reversible.replay.recipes import Recipes
from revformer.reversible.replay.recording import Recording, lock_rng, uncache_autocast
from revformer.reversible.replay.repetition import Samples
from revformer.reversible.replay.saved import FilledError, SavedTensors
from revformer.reversible.replay.undo import undoing


class Call:
    """A call of `forward`, which computes with the weights and the state of `module`.

    Args:
        is_deep: The call runs a whole model, so reversible modules inside it stay reversible.
        is_alone: No other thread may run a recorded call meanwhile.
    """

    recording: Recording
    arguments: Arguments

    def __init__(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        is_deep: bool = False,
        is_alone: bool = True,
    ) -> None:
        self.name, self.module, self.forward = name, module, forward
        self._is_deep, self._is_alone = is_deep, is_alone
        self.saved = SavedTensors(name, is_deep)

    @undoing
    def first_run(
        self,
        args: tuple,
        kwargs: dict[str, Any],
        inputs: Sequence[Tensor],
        refill: Callable[[], None],
        recipes: Recipes | None,
        is_brief: bool,
        like: "Call | None",
    ) -> tuple[Any, Samples]:
        """Run the call and record it. All arguments but `inputs` are kept, and the slots are left
        filled.

        `like` is an earlier call of the same module. Recorded state that equals its state is
        shared.
        """
        self.arguments = Arguments(self.name, args, kwargs, inputs)
        tensors = self.arguments.tensors
        if self._is_alone:
            lock_rng()
        uncache_autocast()
        self.recording = Recording(self.module, [x.device for x in tensors])
        self.saved.first_run(
            refill, recipes, samples := Samples(next(iter(tensors), None)), is_brief
        )
        result = self.forward(*args, **kwargs)
        self.saved.finish()
        self.arguments.end_first_run()
        self.recording.module_state.end_first_run(like.recording.module_state if like else None)
        return result, samples

    @undoing
    def fill(
        self, inputs: Sequence[Tensor], choice: int, recipes: Recipes | None, may_end: bool
    ) -> tuple[Any, Samples]:
        """Recompute to fill the slots. With `may_end`, stop at the last slot and return None."""
        x, args, kwargs = self.enter(inputs)
        self.saved.second_run(recipes, samples := Samples(x, choice), may_end)
        result = None
        with suppress(FilledError):
            result = self.forward(*args, **kwargs)
        self.recording.require_same_weights(self.name, result)
        self.saved.finish()
        return result, samples

    @undoing
    def rerun(self, inputs: Sequence[Tensor]) -> Any:
        """Recompute for the result. Grad mode stays on, or PyTorch could choose other kernels."""
        _, args, kwargs = self.enter(inputs)
        SavedTensors(self.name, self._is_deep).first_run(None)
        result = self.forward(*args, **kwargs)
        self.recording.require_same_weights(self.name, result)
        return result

    def enter(self, inputs: Sequence[Tensor]) -> tuple[Tensor | None, tuple, dict[str, Any]]:
        """Restore the conditions of the first run until `undoing` ends, and give its arguments."""
        if self._is_alone:
            lock_rng()
        self.recording.restore()
        return self.arguments.get(inputs)
