"""Train one small model under each wrapper, in each situation, on two real ranks.

Every cell has dropout and two micro-batches a rank. All run under bf16 autocast, except Llama and
the one whose weights are bf16 themselves. A cell's result is the weights after each SGD step.
"""

import logging
import os
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from itertools import count
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from revformer import ReversibleBlock, ReversibleSequence, rewind
from revformer.kernels.stream import cpu as stream_kernel
from revformer.models.convolution import ShortConvolution
from revformer.models.layers import LayerNorm
from revformer.reversible.layers import rewound_layers
from revformer.reversible.replay import recipes
from revformer.reversible.replay.saved import store_all
from revformer.reversible.replay.undo import undoing
from tests import support
from tests.support import make_stack, set_memory

CASES = ["plain", "tied", "called twice", "shared context", "frozen input", "half weights"]
CASES += ["rewound", "rewound loop"]
LLAMA = "rewound Llama"  # apart, since transformers is slow to import
SNAPSHOTS = {"store": None, "reversible": 2, "auto": None, "checkpoint": 99}
STEPS, RANKS, ACCUMULATE, LR = 3, 2, 2, 0.5


class Mlp(support.Mlp):
    """With our norm and convolution, whose outputs the engine rebuilds from recipes."""

    def __init__(self):
        super().__init__()
        self.norm = nn.Sequential(LayerNorm(8), ShortConvolution(8, 2, causal=True))


class Model(nn.Module):
    def __init__(self, case, memory):
        super().__init__()
        torch.manual_seed(0)
        self.case = case
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        tied = ReversibleSequence([ReversibleBlock(Mlp(), Mlp(), g_chunks=2)] * 3)
        self.stack = tied if case == "tied" else make_stack(2, Mlp)
        self.encoder = make_stack(2, Mlp) if case == "shared context" else None
        self.embedding.requires_grad_(case != "frozen input")
        set_memory(self, memory)
        self.stack.memory_budget = "14kB"  # under "auto", a sublayer or two stay stored
        self.to(torch.bfloat16 if case == "half weights" else torch.float32)

    def forward(self, tokens):
        with torch.autocast("cpu", enabled=self.case != "half weights"):
            x = self.embedding(tokens)
            context = {"context": self.encoder(x.flip(1))} if self.encoder else {}
            x = self.stack(x, context)
            x = self.stack(x) if self.case == "called twice" else x
            return nn.functional.cross_entropy(self.head(x).float().mT, tokens.roll(1, 1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.gate = Mlp(), nn.Parameter(torch.full((8,), 0.5))

    def forward(self, x):
        return x + self.gate * self.mlp(x)


class Rewound(nn.Module):
    """In place of the memory modes, it has numbers of snapshots."""

    def __init__(self, case, memory):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.is_stored = case, memory == "store"
        if case == LLAMA:
            from revformer.reversible import chunking
            from tests.hf.tiny import build

            chunking.USUAL_CHUNK["cpu"] = 1
            self.llama = build("llama")
        else:
            self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
            layers = [Residual()] * 5 if "loop" in case else [Residual() for _ in range(5)]
            self.layers = nn.ModuleList(layers)
        rewind(self, snapshots=SNAPSHOTS[memory])

    @undoing
    def forward(self, tokens):
        if self.is_stored:
            store_all()
        # Some wrappers leave Llama's MLPs whole, which only fp32 can compare with one process.
        with torch.autocast("cpu", enabled=self.case != LLAMA):
            if self.case == LLAMA:
                return self.llama(tokens, labels=tokens).loss
            x = self.embedding(tokens)
            for layer in self.layers:
                x = layer(x)
            return nn.functional.cross_entropy(self.head(x).float().mT, tokens.roll(1, 1))


def build(case, memory):
    return (Rewound if "rewound" in case else Model)(case, memory)


def is_block(module):
    return isinstance(module, ReversibleBlock) or any(
        layer.module is module for layer in rewound_layers(module)
    )


def is_sublayer(module):
    return isinstance(module, Mlp) or type(module).__name__ in ("LlamaAttention", "LlamaMLP")


def loss_of(model, step, rank, micro):
    torch.manual_seed((step * RANKS + rank) * ACCUMULATE + micro)
    return model(torch.randint(11, (3, 6)))


def snapshot(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().double().flatten() for p in whole])


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], LR)


def loop(
    model,
    wrapped,
    optimizer,
    no_sync=lambda step: nullcontext(),
    backward=torch.Tensor.backward,
    snapshot=snapshot,
):
    history = [snapshot(model)]
    for step in range(STEPS):
        for micro in range(ACCUMULATE):
            with no_sync(step) if micro < ACCUMULATE - 1 else nullcontext():
                backward(loss_of(wrapped, step, dist.get_rank(), micro) / ACCUMULATE)
        optimizer.step()
        optimizer.zero_grad()
        history.append(snapshot(model))
    return history


def one_process(model):
    before = snapshot(model)
    for rank in range(RANKS):
        for micro in range(ACCUMULATE):
            (loss_of(model, 0, rank, micro) / ACCUMULATE / RANKS).backward()
    sgd(model).step()
    return before, snapshot(model)


def ddp(**options):
    def train(model):
        wrapped = DistributedDataParallel(model, **options)

        def no_sync(step):  # with static_graph, torch refuses it in the very first backward pass
            return nullcontext() if step == 0 and "static_graph" in options else wrapped.no_sync()

        return loop(model, wrapped, sgd(model), no_sync)

    return train


def fsdp(is_unit, mixed=False):
    def train(model):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] * mixed)
        units = [*filter(is_unit, model.modules())]
        for module in *units, model:
            fully_shard(module, mp_policy=policy)
        return loop(model, model, sgd(model))

    return train


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp

    def gathered(model):
        with Fsdp.summon_full_params(wrapped):
            return snapshot(model)

    options = {"use_orig_params": True, "device_id": torch.device("cpu")}
    for stack in [m for m in model.modules() if isinstance(m, nn.ModuleList)]:
        # By hand, since its auto_wrap_policy would wrap only the first use of a tied block.
        units = {block: Fsdp(block, **options) for block in dict.fromkeys(stack)}
        for index, block in enumerate([*stack]):
            stack[index] = units[block]
    wrapped = Fsdp(model, **options)
    return loop(model, wrapped, sgd(wrapped), snapshot=gathered)


def compile_sublayers(model):
    torch.compiler.config.recompile_limit = 64  # beyond it, they would run uncompiled
    for module in model.modules():
        if is_sublayer(module):
            module.compile()
    return model


def compiled(model):
    wrapped = DistributedDataParallel(compile_sublayers(model))
    return loop(model, torch.compile(wrapped), sgd(model), lambda step: wrapped.no_sync())


def lightning_trainer(model):
    import lightning

    history = [snapshot(model)]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return loss_of(self.model, index // ACCUMULATE, self.global_rank, index % ACCUMULATE)

        def on_train_batch_end(self, outputs, batch, index):
            history.extend([snapshot(model)] * (index % ACCUMULATE == ACCUMULATE - 1))

        def configure_optimizers(self):
            return sgd(model)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(
        accelerator="cpu", devices=RANKS, strategy="ddp", max_epochs=1, enable_model_summary=False,
        accumulate_grad_batches=ACCUMULATE, **quiet,
    ).fit(Module(), range(STEPS * ACCUMULATE))  # fmt: skip
    return history


def fabric(model):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, sgd(model))
    return loop(
        model, wrapped, optimizer, lambda _: fabric.no_backward_sync(wrapped), fabric.backward
    )


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    wrapped, optimizer = accelerator.prepare(model, sgd(model))
    assert isinstance(wrapped, DistributedDataParallel)
    return loop(
        model, wrapped, optimizer, lambda _: accelerator.no_sync(wrapped), accelerator.backward
    )


def transformers_trainer(model):
    import transformers

    history, numbers = [snapshot(model)], count()

    class Trainer(transformers.Trainer):
        def compute_loss(self, wrapped, inputs, num_items_in_batch=None):
            assert isinstance(wrapped, DistributedDataParallel)
            step, micro = divmod(next(numbers), ACCUMULATE)
            return loss_of(wrapped, step, dist.get_rank(), micro)

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            history.append(snapshot(model))

    arguments = transformers.TrainingArguments(
        "out", max_steps=STEPS, gradient_accumulation_steps=ACCUMULATE, max_grad_norm=0,
        per_device_train_batch_size=1, lr_scheduler_type="constant", save_strategy="no",
        use_cpu=True, report_to=[], disable_tqdm=True, remove_unused_columns=False,
    )  # fmt: skip
    data = [{"unused": 0}] * (STEPS * ACCUMULATE * RANKS)
    Trainer(model, arguments, None, data, callbacks=[Note], optimizers=(sgd(model), None)).train()
    return history


def zero(stage):
    def train(model):
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_accumulation_steps": ACCUMULATE,
            "gradient_clipping": 0,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 500,
                "allgather_bucket_size": 500,
                "stage3_param_persistence_threshold": 0,
            },
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": model.case == "half weights"},
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)

        def gathered():
            with deepspeed.zero.GatheredParameters(list(model.parameters())):
                return snapshot(model)

        history = [gathered()]
        for step in range(STEPS):
            for micro in range(ACCUMULATE):
                engine.backward(loss_of(engine, step, dist.get_rank(), micro))
                engine.step()
            history.append(gathered())
        return history

    return train


NATIVE = {
    "DDP": ddp(),
    "DDP find_unused_parameters": ddp(find_unused_parameters=True),
    "DDP static_graph": ddp(static_graph=True),
    "DDP gradient_as_bucket_view": ddp(gradient_as_bucket_view=True),
    "FSDP2 on blocks": fsdp(is_block),
    "FSDP2 on sublayers": fsdp(is_sublayer),
    "FSDP2 mixed precision": fsdp(is_block, mixed=True),
}
THIRD_PARTY = {  # and others that are slow to start
    "Lightning Trainer": lightning_trainer,
    "Fabric": fabric,
    "Accelerate": accelerate,
    "transformers Trainer": transformers_trainer,
    "DeepSpeed ZeRO 1": zero(1),
    "DeepSpeed ZeRO 2": zero(2),
    "DeepSpeed ZeRO 3": zero(3),
    "FSDP1": fsdp1,
    "torch.compile": compiled,
}


@contextmanager
def as_under_torchrun():
    """The libraries look for their rank in the environment, and for ninja on the path."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", DS_ACCELERATOR="cpu")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        yield


def modes(wrapper, case):
    """Those to compare with "store". Each wrapper meets each case, and each mode in two of them."""
    every = "reversible", "auto", "checkpoint"
    return every if case in ("tied", "rewound") else every[: 2 if wrapper == "DDP" else 1]


def spy(owner, name, used):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: used.add(name) or function(*args))


def run_cells(wrappers, cases):
    """On each rank. Returns {(wrapper, case): {memory mode or "alone": weights}}."""
    # So that this small model takes the paths of a large one.
    recipes.SMALLEST["cpu"] = 1
    results = {}
    with as_under_torchrun():
        for wrapper in wrappers:
            for case in cases:
                cell = results[wrapper, case] = {}
                if "compile" in wrapper:  # so that it compiles under the engine, which runs first
                    torch.compiler.reset()
                with spy(stream_kernel, "add", used := set()), spy(recipes._Recipe, "get", used):
                    for memory in *modes(wrapper, case), "store":
                        cell[memory] = (NATIVE | THIRD_PARTY)[wrapper](build(case, memory))
                assert "rewound" in case or used == {"add", "get"}
                alone = build(case, "store")
                cell["alone"] = one_process(
                    compile_sublayers(alone) if "compile" in wrapper else alone
                )
    return results
