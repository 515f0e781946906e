"""Copy a weight to a GPU while the product with the one before it runs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.earlier_work: Any = None  # an event


_lane_of = cache(_Lane)


def on_side_stream(device: torch.device, copy: Callable[[], Tensor]) -> Tensor:
    """The host first waits for all products but the latest. Otherwise it would run ahead, and fill
    the device with weights."""
    lane, main = _lane_of(device), torch.cuda.current_stream(device)
    if lane.earlier_work is not None:
        lane.earlier_work.synchronize()
    lane.earlier_work = main.record_event()
    with torch.cuda.stream(lane.stream):
        weight = copy()
    main.wait_stream(lane.stream)
    weight.record_stream(main)
    return weight
