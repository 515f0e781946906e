"""The same situations in revformer and in its peers, with each one's relative gradient error.

The reference is the same library's forward pass with all activations kept, on the same dropout
masks, in one process. For the peers that is plain autograd; for us, store mode.
"""

import copy
import importlib
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import revformer
from revformer.cli.console import table
from revformer.reversible.diagnostics import relative_error
from revformer.training.distributed.launch import launch

DIM = 32
LIBRARIES = ["revformer", "reformer-pytorch", "performer-pytorch", "RevTorch", "MemCNN"]
CASES: dict[str, dict[str, Any]] = {
    "fp32, depth 48": {"depth": 48},
    "dropout": {"dropout": 0.1},
    "bf16 autocast, depth 48": {"depth": 48, "autocast": True},
    "frozen input": {"frozen": True},
    "autograd.grad": {"functional": True},
    "eval() before backward": {"dropout": 0.1, "switch": True},
    "called twice, dropout": {"dropout": 0.1, "calls": 2},
    "DDP": {"ddp": {}},
    "DDP, tied weights": {"ddp": {}, "tied": True},
    "DDP, called twice": {"ddp": {}, "calls": 2},
    "DDP, find_unused_parameters": {"ddp": {"find_unused_parameters": True}},
    "DDP, static_graph, twice, dropout": {
        "ddp": {"static_graph": True},
        "calls": 2,
        "dropout": 0.1,
    },
}


class Dropout(nn.Dropout):
    """Notes its masks or, in the reference, applies those that were noted."""

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.masks: list[Tensor] = []
        self.is_reference = False

    def forward(self, x: Tensor) -> Tensor:
        if self.is_reference:
            return x * self.masks.pop(0)
        self.masks.append(super().forward(torch.ones_like(x)))
        return x * self.masks[-1]


def make_stack(
    library: str, pairs: list[tuple[nn.Module, nn.Module]]
) -> tuple[nn.Module, Callable]:
    """The library's stack, and a function that gives the sum of its two output streams."""

    def joined(stack: nn.Module, x: Tensor) -> Tensor:
        return sum(stack(torch.cat([x, x], -1)).chunk(2, -1))

    if library == "revformer":
        blocks = [revformer.ReversibleBlock(*pair) for pair in pairs]
        return revformer.ReversibleSequence(blocks), lambda stack, x: 2 * stack(x)
    if library == "reformer-pytorch":
        from reformer_pytorch.reversible import ReversibleSequence

        return ReversibleSequence(pairs), joined
    if library == "performer-pytorch":
        from performer_pytorch.reversible import ReversibleSequence

        return ReversibleSequence(pairs), lambda stack, x: stack(x)
    if library == "RevTorch":
        import revtorch

        blocks = [revtorch.ReversibleBlock(*pair, 2, fix_random_seed=True) for pair in pairs]
        return revtorch.ReversibleSequence(nn.ModuleList(blocks)), joined
    import memcnn

    couplings = [memcnn.AdditiveCoupling(*pair, split_dim=2) for pair in pairs]
    return nn.Sequential(*map(memcnn.InvertibleModuleWrapper, couplings)), joined


class Model(nn.Module):
    def __init__(self, library: str, case: dict[str, Any]) -> None:
        super().__init__()

        def sublayer() -> nn.Module:
            up = nn.LayerNorm(DIM), nn.Linear(DIM, 4 * DIM), nn.GELU()
            return nn.Sequential(*up, Dropout(case.get("dropout", 0)), nn.Linear(4 * DIM, DIM))

        pairs = [(sublayer(), sublayer()) for _ in range(case.get("depth", 4))]
        self.pairs = pairs[:1] * len(pairs) if case.get("tied") else pairs
        self.embedding = nn.Embedding(50, DIM).requires_grad_(not case.get("frozen"))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 50))
        self.stack, self.run = make_stack(library, self.pairs)
        self.case = case

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=self.case.get("autocast", False)):
            x = self.embedding(tokens) * 0.02
            for _ in range(self.case.get("calls", 1)):
                x = self.run(self.stack, x)
            return F.cross_entropy(self.head(x).float().mT, tokens.roll(1, 1))

    def keep_activations(self) -> None:
        def plain(_: nn.Module, x1: Tensor) -> Tensor:
            x2 = x1
            for f, g in self.pairs:
                x1 = x1 + f(x2)
                x2 = x2 + g(x1)
            return x1 + x2

        if isinstance(self.stack, revformer.ReversibleSequence):
            self.stack.memory = "store"
        else:
            self.run = plain
        for module in self.modules():
            if isinstance(module, Dropout):
                module.is_reference = True


def gradient(model: nn.Module) -> Tensor:
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([grad.flatten() for grad in grads])


def error_of(library: str, case: dict[str, Any]) -> str:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = wrapped = Model(library, case)
    if "ddp" in case:
        wrapped = DistributedDataParallel(model, **case["ddp"])
        torch.manual_seed(1 + dist.get_rank())
    for _ in range(2 if "ddp" in case else 1):
        model.zero_grad()
        for module in model.modules():
            getattr(module, "masks", []).clear()
        loss = wrapped(tokens := torch.randint(50, (4, 16)))
        model.train(not case.get("switch"))
        if case.get("functional"):
            parameters = list(model.parameters())
            for parameter, grad in zip(
                parameters, torch.autograd.grad(loss, parameters), strict=True
            ):
                parameter.grad = grad
        else:
            loss.backward()
    reference = copy.deepcopy(model)
    reference.zero_grad()
    reference.keep_activations()
    reference(tokens).backward()
    expected = gradient(reference)
    if "ddp" in case:
        dist.all_reduce(expected)
        expected /= 2
    return f"{relative_error(gradient(model), expected):.2g}"


def cell(library: str, case: dict[str, Any]) -> str:
    try:
        return (
            launch(partial(error_of, library, case), 2)
            if "ddp" in case
            else error_of(library, case)
        )
    except RuntimeError as error:
        return "ready twice" if "ready only once" in str(error) else "error"


def cache_error(library: str, layer: Callable[[], nn.Module], autocast: bool) -> str:
    """Gradient caching against the same chunks with their graphs kept, buffers included."""
    # The published package imports itself under another name.
    sys.modules["grad_cache"] = importlib.import_module("gradcache")
    from gradcache.grad_cache import GradCache

    def loss_fn(q: Tensor, p: Tensor) -> Tensor:
        return F.cross_entropy((q @ p.T).float(), torch.arange(len(q)))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(DIM, DIM), layer(), nn.Linear(DIM, DIM))
    reference, batches = copy.deepcopy(model), torch.randn(2, 64, DIM)
    make = revformer.GradCache if library == "revformer" else GradCache
    torch.manual_seed(1)
    try:
        with torch.autocast("cpu", enabled=autocast):
            make([model, model], 8, loss_fn)(*batches)
    except RuntimeError:
        return "error"
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        loss = loss_fn(*(torch.cat([*map(reference, batch.split(8))]) for batch in batches))
    loss.backward()
    pairs = [
        (gradient(model), gradient(reference)),
        *zip(model.buffers(), reference.buffers(), strict=True),
    ]
    return f"{max(relative_error(*pair) for pair in pairs):.2g}"


if __name__ == "__main__":
    peers.require("reformer_pytorch", "performer_pytorch", "revtorch", "memcnn", "gradcache")
    rows = [[name, *(cell(library, case) for library in LIBRARIES)] for name, case in CASES.items()]
    print(table(["", *LIBRARIES], rows), end="\n\n")
    cached = {
        "dropout": (partial(nn.Dropout, 0.1), False),
        "bf16 autocast": (nn.GELU, True),
        "BatchNorm, with its statistics": (partial(nn.BatchNorm1d, DIM), False),
    }
    names = ["revformer", "GradCache"]
    print(
        table(
            ["", *names],
            [[name, *(cache_error(n, *case) for n in names)] for name, case in cached.items()],
        )
    )
