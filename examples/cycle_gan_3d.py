"""One invertible generator for both directions of a cycle GAN on volumes, under DDP."""

import torch
import torch.distributed as dist
from ranks import STEPS, main, report, seed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from revformer import AdditiveCoupling, Invertible


def convolutions(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv3d(channels, channels, 3, padding=1),
        nn.InstanceNorm3d(channels),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
    )


class Exchange(nn.Module):
    """Any module with an inverse will do. This one mixes an image with its segmentation."""

    def __init__(self) -> None:
        super().__init__()
        self.to_image, self.to_labels = convolutions(4), convolutions(4)

    def forward(self, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        image = image + self.to_image(labels.clone())
        return image, labels + self.to_labels(image.clone())

    def inverse(self, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        labels = labels - self.to_labels(image.clone())
        return image - self.to_image(labels.clone()), labels


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(
            Invertible(AdditiveCoupling(convolutions(2))) for _ in range(3)
        )
        self.exchange = Invertible(Exchange())

    def forward(self, image: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for coupling in self.couplings:
            image = coupling(image)
        fake, fake_labels = self.exchange(image, labels)
        back, _ = self.exchange.inverse(fake.relu_(), fake_labels)
        for coupling in reversed(self.couplings):
            back = coupling.inverse(back)
        return fake, fake_labels, back


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return Generator()


def loss_of(model: nn.Module, step: int, rank: int) -> Tensor:
    seed(step, rank)
    image, labels, other_domain = torch.randn(3, 2, 4, 8, 8, 8)
    fake, fake_labels, back = model(image, labels)
    errors = fake - other_domain, fake_labels - labels, back - image
    return sum(error.square().mean() for error in errors)


def train() -> nn.Module:
    model = make_model()
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        (loss := loss_of(wrapped, step, dist.get_rank())).backward()
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    main(train)
