"""A contrastive dual encoder with cached gradients, and negatives from all ranks."""

import torch
import torch.distributed as dist
from ranks import STEPS, main, report, seed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer import GradCache, Performer

CHUNK = 4


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.stack = Performer(dim=16, depth=2, heads=2, n_features=16, causal=False, dropout=0.1)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return nn.functional.normalize(self.stack(self.embedding(tokens), mask).sum(1), dim=-1)


def make_model(encoders: str = "tied") -> nn.ModuleList:
    torch.manual_seed(0)
    first = Encoder()
    return nn.ModuleList([first, first if encoders == "tied" else Encoder()])


def batch_of(step: int, rank: int) -> list[dict[str, Tensor]]:
    """18 queries, each the start of its passage."""
    seed(step, rank)
    tokens, mask = torch.randint(100, (18, 24)), torch.arange(24) < torch.randint(8, 25, (18, 1))
    return [{"tokens": tokens[:, :8], "mask": mask[:, :8]}, {"tokens": tokens, "mask": mask}]


def contrastive_loss(queries: Tensor, passages: Tensor) -> Tensor:
    return nn.functional.cross_entropy(queries @ passages.T * 10, torch.arange(len(queries)))


def train(encoders: str) -> nn.Module:
    model = make_model(encoders)
    wrapped = {encoder: DistributedDataParallel(encoder) for encoder in dict.fromkeys(model)}
    cache = GradCache([wrapped[encoder] for encoder in model], CHUNK, contrastive_loss, gather=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        loss = cache(*batch_of(step, dist.get_rank()))
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    main(train, encoders=["tied", "separate"])
