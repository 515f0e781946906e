"""One small model for each public face of the engine, around the same layer.

Each is built in one of three ways: as users get it, with its activations stored, or "plain", which
is the same mathematics in ordinary autograd without any of the engine.
"""

import torch
import torch.nn.functional as F
from torch import nn

import revformer
from revformer.models.caches import Carry
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import undoing

DIM, LENGTH = 8, 12


class Layer(nn.Module):
    """It treats each position alone, and does whichever of the `features` it is given."""

    position_wise = True

    def __init__(self, features, out=DIM):
        super().__init__()
        self.features, self.outside = features, None
        self.up, self.down = nn.Linear(DIM, 2 * DIM), nn.Linear(2 * DIM, out)
        self.dropout = nn.Dropout(0.2 if "dropout" in features else 0)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        hidden = self.dropout(self.up(x if self.outside is None else x + self.outside).tanh())
        if "buffers" in self.features:
            self.calls += 1
            hidden = hidden * (1 + 0.1 * self.calls)
        if "auxiliary" in self.features:
            revformer.add_auxiliary_loss(hidden.square().mean())
        return 0.3 * self.down(hidden)


class Face(nn.Module):
    """Maps [batch, LENGTH, 2 * DIM] to a loss."""

    is_exact = True  # whether its gradients are those of stored activations, bit for bit

    def __init__(self, features, way):
        super().__init__()
        self.way, first = way, {}

        def layer(out=DIM):
            return (
                first.setdefault(out, Layer(features, out))
                if "tied" in features
                else Layer(features, out)
            )

        self.build(layer)

    @undoing
    def forward(self, x):
        if self.way == "stored":
            store_all()
        return (self.plain(x) if self.way == "plain" else self.run(x)).float().sin().mean()

    def units(self):
        """What FSDP shards before the root."""
        return [*dict.fromkeys(self.layers)]

    def wrapped(self, wrap):
        return wrap(self)

    def backward(self, loss):
        loss.backward()


class Blocks(Face):
    def build(self, layer):
        self.layers = revformer.ReversibleSequence(
            [revformer.ReversibleBlock(layer(), layer()) for _ in range(3)]
        )

    def run(self, x):
        return torch.cat(self.layers(x.chunk(2, -1)), -1)

    def plain(self, x):
        x1, x2 = x.chunk(2, -1)
        for block in self.layers:
            x1 = x1 + block.f(x2)
            x2 = x2 + block.g(x1)
        return torch.cat([x1, x2], -1)


class Additive(Blocks):
    def build(self, layer):
        self.layers = nn.Sequential(
            *(revformer.AdditiveCoupling(layer(), layer(), -1) for _ in range(3))
        )

    def run(self, x):
        return self.layers(x)


class Scaling(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        x1, x2 = x.chunk(2, -1)
        return torch.cat([x2, x1 * self.f(x2).float().exp()], -1)

    def inverse(self, y):
        x2, y1 = y.chunk(2, -1)
        return torch.cat([y1 / self.f(x2).float().exp(), x2], -1)


class Invertible(Face):
    is_exact = False

    def build(self, layer):
        self.layers = nn.Sequential(*(revformer.Invertible(Scaling(layer())) for _ in range(5)))

    def run(self, x):
        return self.layers(x)

    def plain(self, x):
        for layer in self.layers:
            x = layer.module(x)
        return x


class Rewind(Face):
    def build(self, layer):
        self.layers = nn.Sequential(*(Scaling(layer()) for _ in range(5)))
        if self.way != "plain":
            revformer.rewind(self.layers, snapshots=2)

    def run(self, x):
        return self.layers(x)

    plain = run


@revformer.register("feed_forward", "conformance")
def _given_layer(config, index):
    return config.options["make"]()


class Slices(Face):
    """The input reaches the model through a hook, as a soft prompt would."""

    def build(self, layer):
        sizes = {"dim": DIM, "depth": 2, "heads": 2, "window": 5, "n_features": 8, "slice_len": 4}
        self.model = revformer.PerformerLM(
            9, feed_forward="conformance", options={"make": layer}, **sizes
        )
        self.model.config.options.clear()
        self.model.embedding.register_forward_hook(self.add_prompt)

    @property
    def layers(self):
        return self.model.stack.layers

    def add_prompt(self, embedding, _, out):
        return out + embedding.prompt

    def tokens(self, x):
        self.model.embedding.prompt = x[:, :1, :DIM] * 1
        return (x[..., -1].detach().abs() * 99).long() % 9

    def run(self, x):
        return self.model(tokens := self.tokens(x), targets=tokens, reduction="none")

    def plain(self, x):
        model, losses, left = self.model, [], [{}, {}]
        for number, part in enumerate(self.tokens(x).split(4, 1)):
            x1 = x2 = model.embedding(part)
            carries = [Carry(4 * number, tensors, {}) for tensors in left]
            with revformer.auxiliary_losses() as extra:
                for block, carry in zip(self.layers, carries, strict=True):
                    x1 = x1 + block.f(x2, cache=carry)
                    x2 = x2 + block.g(x1)
            for loss in extra:
                revformer.add_auxiliary_loss(loss * 4 / LENGTH)
            logits = model.head(model.stack.norm((x1 + x2) / 2)).float()
            losses.append(F.cross_entropy(logits.mT, part, reduction="none"))
            left = [carry.after for carry in carries]
        return torch.cat(losses, 1)


class Cached(Face):
    """Its encoder is reversible too."""

    is_exact = False

    def build(self, layer):
        self.layers = revformer.ReversibleSequence(
            [revformer.ReversibleBlock(layer(), layer()) for _ in range(2)]
        )
        self.encoder = [self.layers]

    def units(self):
        return [*self.layers]

    def wrapped(self, wrap):
        self.encoder = [wrap(self.layers)]
        return self

    def run(self, x):
        return self.compare(
            torch.cat(
                [revformer.cached_forward(self.encoder[0], part) for part in x[..., :DIM].split(1)]
            )
        )

    def plain(self, x):
        parts = (Blocks.plain(self, part.repeat(1, 1, 2)) for part in x[..., :DIM].split(1))
        return self.compare(torch.cat([sum(y.chunk(2, -1)) / 2 for y in parts]))

    def compare(self, y):
        return y[:, 0] @ y[:, 1].T

    def backward(self, loss):
        revformer.cached_backward(loss)


FACES = {face.__name__: face for face in (Blocks, Additive, Invertible, Rewind, Slices, Cached)}


def build(face, features, way):
    torch.manual_seed(0)
    return FACES[face](features, way)


def inputs(seed=0):
    return torch.randn(3, LENGTH, 2 * DIM, generator=torch.Generator().manual_seed(seed))
