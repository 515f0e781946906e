import pytest
import torch

import revformer
from benchmarks.measuring import peak_tensor_bytes
from revformer import ReversibleBlock, ReversibleSequence
from revformer.errors import ConfigError
from revformer.reversible.budget import parse_budget
from tests.support import Mlp, assert_modes_agree, make_stack


def count_second_runs(stack, x):
    replays = []
    for sublayer in {s for block in stack for s in (block.f, block.g)}:
        sublayer.register_forward_hook(lambda *_: replays.append(revformer.is_replaying()))
    stack(x).sum().backward()
    return sum(replays)


@pytest.mark.parametrize("budget", ["1B", "40kB", "70kB", "1GB", None])
@pytest.mark.filterwarnings("ignore:memory_budget")
def test_any_budget_gives_the_stored_bits_even_in_several_backward_passes(budget, device):
    blocks = [ReversibleBlock(Mlp(), Mlp(), g_chunks=3) for _ in range(6)]
    stack, x = ReversibleSequence(blocks, memory_budget=budget), torch.randn(4, 10, 8)

    def scenario(stack):
        loss = stack(stack(x)).square().sum()
        loss.backward(retain_graph=True)
        (first,) = torch.autograd.grad(loss, stack[0].f.up.weight, create_graph=True)
        first.square().sum().backward()

    assert_modes_agree(stack, scenario, ["auto"])


def test_a_larger_budget_rewinds_fewer_sublayers():
    counts = [
        count_second_runs(make_stack(6, memory="auto", memory_budget=budget), torch.randn(4, 10, 8))
        for budget in ("20kB", "50kB", "80kB", "1GB", None)
    ]
    assert counts[0] == 12 > counts[1] > counts[2] > counts[3] == counts[4] == 0


def test_a_budget_that_is_set_on_a_built_model_counts():
    model = revformer.PerformerLM(dim=16, depth=4, heads=2, n_features=8, memory="auto")
    tokens, counts = torch.randint(256, (2, 64)), []
    for budget in "100kB", "1GB":
        model.memory_budget = budget
        counts.append(count_second_runs(model.stack.layers, model.embed(tokens)))
    assert counts == [8, 0]
    assert model.config.memory_budget == "1GB"
    with pytest.raises(ConfigError, match="not a size"):
        model.memory_budget = "plenty"


@pytest.mark.parametrize("pattern", ["lsh", "favor"])
def test_a_model_stays_within_its_budget_and_uses_much_of_it(pattern):
    tokens, sizes = torch.randint(256, (2, 512)), {"dim": 64, "depth": 8, "n_features": 16}
    for mib in 16, 32:
        options = {"pattern": [pattern], "memory": "auto", "memory_budget": f"{mib}MiB"}
        model = revformer.ReformerLM(heads=2, n_hashes=1, **sizes, **options)
        model(tokens[:, :8], targets=tokens[:, :8]).backward()
        peak = peak_tensor_bytes(lambda model=model: model(tokens, targets=tokens).backward())
        assert 0.55 * mib < peak / 2**20 <= mib


def test_a_large_sublayer_late_in_the_stack_evicts_earlier_ones():
    class Wide(Mlp):
        def forward(self, x):
            return super().forward(x[..., None, :].repeat(1, 1, 8, 1)).mean(-2)

    def stack(last):
        blocks = [*make_stack(3), ReversibleBlock(Mlp(), last())]
        return ReversibleSequence(blocks, "auto", memory_budget="150kB")

    x = torch.randn(4, 10, 8)
    assert count_second_runs(stack(Mlp), x) == 0
    assert count_second_runs(stack(Wide), x) > 1
    assert_modes_agree(stack(Wide), lambda stack: stack(x).sum().backward(), ["auto"])


def test_a_small_budget_makes_the_feed_forward_chunks_smaller():
    x = torch.empty(1, 4096, 64)
    chunks = [
        revformer.Reformer(64, 1, 2, memory_budget=budget).layers[0].g_chunks(x)
        for budget in (None, "1GiB", "16MiB")
    ]
    assert chunks[0] == chunks[1] < chunks[2]


def test_a_budget_that_cannot_be_met_is_reported():
    with pytest.warns(UserWarning, match="too small for this input"):
        make_stack(memory="auto", memory_budget="2kB")(torch.randn(4, 10, 8))


def test_budgets_are_read_as_people_write_them():
    sizes = {"512MiB": 2**29, "1.5 GB": 1.5e9, "2gib": 2**31, 4096: 4096, 2e9: 2e9, "7B": 7}
    sizes |= {"8G": 8e9, ".5GB": 5e8, "1Gi": 2**30}
    assert {text: parse_budget(text) for text in sizes} == sizes
    for text in 8, "8", "-1GB", "much", "8 bits", "nan":
        with pytest.raises(ConfigError, match="as in 512MiB"):
            make_stack(memory_budget=text)
