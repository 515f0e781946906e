import math
import os
import subprocess
import sys

import pytest
import torch

from revformer.attention import lsh
from revformer.errors import ConfigError
from revformer.kernels.band import backends
from revformer.kernels.hashing import hash_buckets
from revformer.kernels.hashing.spec import bucket_factors, naive_hash_buckets


@pytest.mark.parametrize("n_buckets", [1, 2, 6, 64, 96, 130, 512, 8192])
def test_hashing_matches_the_naive_twin(n_buckets, device):
    qk = torch.randn(2, 3, 300, 16)
    rotations = lsh.draw_rotations(3, n_buckets, 16)
    buckets = hash_buckets(qk, rotations, n_buckets)
    assert math.prod(bucket_factors(n_buckets)) == n_buckets
    assert 0 <= buckets.min() <= buckets.max() < n_buckets
    assert (buckets != naive_hash_buckets(qk, rotations, n_buckets)).sum() <= 1  # a near tie


def test_a_query_sees_the_latest_earlier_keys_of_its_bucket_and_itself_only_when_alone(kernels):
    buckets = torch.tensor([0, 1, 0, 0, 0, 1, 0], dtype=torch.int32).view(1, 1, 1, 7)
    one_hot = torch.eye(7).view(1, 1, 7, 7)
    weights = lsh.lsh_attention(
        torch.ones(1, 1, 7, 7), one_hot, buckets, n_buckets=2, bucket_size=2
    )
    seen = [row.nonzero().flatten().tolist() for row in weights[0, 0]]
    assert seen == [[0], [1], [0], [0, 2], [0, 2, 3], [1], [2, 3, 4]]


def test_seeded_rotations_are_frozen_and_more_rounds_extend_fewer():
    few, many = (lsh.draw_rotations(n, 2, 2, seed=0) for n in (1, 4))
    assert torch.equal(few, many[:1])
    torch.testing.assert_close(few, torch.tensor([[[0.975224, 0.221220]]]))


def test_an_odd_bucket_count_is_refused():
    with pytest.raises(ConfigError, match="use n_buckets=8"):
        bucket_factors(7)


def test_the_kernel_builds_here_and_gives_the_same_bits_on_any_number_of_threads():
    qk, v = torch.randn(2, 1, 5, 300, 24)
    assert backends.take_heads(qk, qk, v)
    buckets = torch.randint(4, (1, 5, 2, 300))
    one = lsh.lsh_attention(qk, v, buckets, n_buckets=4)
    torch.set_num_threads(3)
    try:
        assert torch.equal(lsh.lsh_attention(qk, v, buckets, n_buckets=4), one)
    finally:
        torch.set_num_threads(1)


def test_the_kernel_refuses_buckets_that_it_would_index_out_of_bounds():
    qk = torch.randn(1, 1, 8, 4)
    with pytest.raises(ValueError, match="n_buckets=2"):
        lsh.lsh_attention(qk, qk, torch.full((1, 1, 1, 8), 2), n_buckets=2)


@pytest.mark.slow
def test_without_a_compiler_attention_still_runs_and_says_so():
    code = "import torch, revformer; print(revformer.Reformer(8, 1, 2)(torch.randn(1, 9, 8)).shape)"
    env = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "[1, 9, 8]" in done.stdout
    assert "Install g++" in done.stderr
