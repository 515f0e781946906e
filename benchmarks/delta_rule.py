"""The delta rule alone, forward and backward: our two forms, and transformers' PyTorch form.

One sequence of 4,096 tokens with 8 heads of 64, in fp32. They take turns, and the median counts.
"""

from statistics import median

import peers
import torch
from measuring import seconds

from revformer import cpu_pool
from revformer.attention import delta_attention
from revformer.cli.console import table
from revformer.kernels.delta import plain
from revformer.kernels.delta.spec import Rule


def main() -> None:
    peers.require("transformers")
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    gates = -torch.rand(1, 4096, 8) / 10, torch.rand(1, 4096, 8)
    inputs = [x.requires_grad_() for x in (*torch.randn(3, 1, 4096, 8, 64), *gates)]
    heads = [x.transpose(1, 2) for x in inputs]
    forms = {
        "C++": lambda: delta_attention(*heads)[0].transpose(1, 2),
        "plain": lambda: plain.delta_rule(Rule(*heads, None))[0].transpose(1, 2),
        # It divides the queries by the root of their size.
        "transformers": lambda: (
            8 * torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
        ),
    }
    expected, grad = forms["transformers"]().detach(), torch.randn_like(inputs[0])
    with cpu_pool():
        turns = [
            [seconds(lambda f=f: torch.autograd.grad(f(), inputs, grad)) for f in forms.values()]
            for _ in range(5)
        ]
    times = [median(column) for column in zip(*turns, strict=True)]
    errors = [(form().detach() - expected).abs().max() for form in forms.values()]
    rows = [
        [name, f"{1000 * time:.0f}", f"{time / times[0]:.1f}", f"{error:.0e}"]
        for name, time, error in zip(forms, times, errors, strict=True)
    ]
    print(table(["form", "ms", "ratio", "largest difference"], rows))


if __name__ == "__main__":
    main()
