import warnings

import numpy as np
import plain_rules
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peerward import InputError, aggregate
from peerward.core import blocks

OPTIONS = {
    "flame": {"noise": 0},
    "centered-clipping": {"iterations": 3},
    "balance": {"gamma": 1.0},
}
PLAIN = [
    *("mean", "median", "trimmed-mean", "krum", "multi-krum", "bulyan", "cos-l2"),
    *("flame", "fltrust", "geometric-median", "centered-clipping", "balance"),
]
STATELESS = [*PLAIN, "swb"]
seeds, counts = st.integers(0, 10**6), st.integers(7, 14)


def matrix(seed, n, d=40):
    rng = torch.Generator().manual_seed(seed)
    spread = 0.3 + torch.rand(n, 1, generator=rng)
    return torch.randn(d, generator=rng) + spread * torch.randn(n, d, generator=rng)


def fast(name, x, **options):
    return aggregate(name, x, f=1, **OPTIONS.get(name, {}), **options)


@pytest.mark.parametrize("name", PLAIN)
@given(seeds, counts)
def test_agrees_with_a_plain_implementation(name, seed, n):
    x, extra = matrix(seed, n), {"gamma": 1.0} if name == "balance" else {}
    expected = getattr(plain_rules, name.replace("-", "_"))(x.double().numpy(), 1, **extra)
    np.testing.assert_allclose(fast(name, x), expected, atol=2e-3 if "geometric" in name else 2e-5)


@pytest.mark.parametrize("rotation", ["hadamard", "qr"])
@pytest.mark.parametrize(("n", "trim"), [(4, 1), (9, 2), (40, 10)])
def test_swb_agrees_with_a_plain_implementation(rotation, n, trim):
    x = matrix(n, n, 100).double()
    drawn = torch.randint(1 << 62, (2,), generator=torch.Generator().manual_seed(5)).tolist()
    streams = [np.random.default_rng(seed) for seed in drawn]
    result = aggregate("swb", x, beta=0.2, seed=5, chunk=32, rotation=rotation)
    np.testing.assert_allclose(
        result, plain_rules.swb(x.numpy(), trim, streams, 32, rotation), atol=1e-9
    )


@pytest.mark.parametrize("n", [*range(1, 36), 64, 101])
def test_order_statistics_at_every_count_with_ties(n):
    x = torch.randint(4, (n, 300), generator=torch.Generator().manual_seed(n)).float()
    np.testing.assert_array_equal(aggregate("median", x), np.median(x, axis=0))
    expected = plain_rules.trimmed_mean(x.numpy(), int(0.3 * n + 1e-9))
    np.testing.assert_allclose(aggregate("trimmed-mean", x, beta=0.3), expected, atol=1e-5)


@pytest.mark.parametrize("name", STATELESS)
@given(seeds, counts, st.booleans())
def test_the_order_of_inputs_does_not_matter(name, seed, n, twins):
    x = matrix(seed, n)
    if twins:
        x[3] = x[4] = x[2]
    order = torch.randperm(n, generator=torch.Generator().manual_seed(seed))
    shuffled = fast(name, x[order], own=int(order.argmin()))
    torch.testing.assert_close(
        shuffled, fast(name, x), atol=2e-3 if "geometric" in name else 2e-5, rtol=0
    )


@pytest.mark.parametrize("name", ["krum", "swb"])
@given(seeds)
def test_exact_ties_break_alike_in_any_order(name, seed):
    x = matrix(seed, 3 if name == "krum" else 2)
    torch.testing.assert_close(aggregate(name, x, beta=0), aggregate(name, x.flip(0), beta=0))


@pytest.mark.parametrize("name", STATELESS)
def test_equal_inputs_are_returned(name):
    row = matrix(0, 1)
    torch.testing.assert_close(fast(name, row.repeat(8, 1)), row[0], atol=1e-5, rtol=0)
    assert not fast(name, torch.zeros(8, 5)).any()


@pytest.mark.parametrize("name", STATELESS)
@given(seeds, st.integers(8, 12), st.sampled_from(["nan", "inf", "-inf"]))
def test_a_non_finite_first_row_is_named_and_left_out(name, seed, n, value):
    x = matrix(seed, n)
    x[0, seed % 40] = float(value)
    with pytest.warns(UserWarning, match="row 0"):
        result = fast(name, x, own=1)
    torch.testing.assert_close(result, fast(name, x[1:]))


@pytest.mark.parametrize("name", [name for name in STATELESS if name != "mean"])
def test_one_huge_row_moves_no_robust_rule_far(name):
    x = matrix(0, 9)
    x[4] = 1e30
    assert fast(name, x).abs().max() < 10


@pytest.mark.parametrize("name", STATELESS)
def test_blocks_give_the_result_of_the_whole(name, monkeypatch):
    x = matrix(1, 8, 9000)
    whole = fast(name, x)
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 1)
    torch.testing.assert_close(fast(name, x), whole, atol=1e-3, rtol=0)
    assert torch.equal(x, matrix(1, 8, 9000))


def test_updates_are_taken_from_the_start():
    x, start = matrix(2, 8), 5 * matrix(3, 1)[0]
    for name in ("fltrust", "cos-l2", "flame"):
        torch.testing.assert_close(
            fast(name, x + start, start=start), fast(name, x) + start, atol=1e-4, rtol=0
        )


def test_flame_adds_noise_in_proportion_to_the_median_norm():
    x = matrix(0, 7, 20_000)
    noise = aggregate("flame", x) - aggregate("flame", x, noise=0)
    assert float(noise.std()) == pytest.approx(0.001 * float(x.norm(dim=1).median()), rel=0.03)


def test_an_unmet_precondition_is_never_silent():
    x = matrix(0, 4)
    with pytest.raises(InputError, match="krum with f=1 needs 5 inputs and has 4"):
        aggregate("krum", x, beta=0.3)
    with pytest.warns(UserWarning, match="fell back to f=0"):
        assert torch.equal(aggregate("krum", x, 0.3, on_unmet="fallback"), aggregate("krum", x, 0))
    with pytest.warns(UserWarning, match="fell back to the median"):
        torch.testing.assert_close(aggregate("bulyan", x[:2], on_unmet="fallback"), x[:2].mean(0))
    with pytest.warns(UserWarning, match="forced"):
        assert aggregate("bulyan", x, 0.3, on_unmet="force").isfinite().all()


def test_other_kinds_of_matrix():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert aggregate("Trimmed_Mean", [[1, 2], [3, 6]]).tolist() == [2, 4]
        assert aggregate("median", np.eye(3)).dtype == torch.float64
        assert aggregate("mean", [torch.ones(2).bfloat16()] * 3).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "x", "options", "message"),
    [
        ("medain", [[1.0]], {}, "Did you mean 'median'"),
        ("ward", [[1.0]], {}, "needs a node"),
        ("swb-dm", [[1.0]], {}, "needs a node"),
        ("swb", [[1.0]], {"pases": 2}, "Did you mean 'passes'"),
        ("mean", [1.0], {}, "n×d"),
        ("mean", [[1.0], [1.0, 2.0]], {}, "n×d"),
        ("mean", [[float("nan")]], {}, "Every row"),
    ],
)
def test_bad_calls(name, x, options, message):
    with pytest.raises(InputError, match=message):
        aggregate(name, x, **options)


@pytest.mark.parametrize("name", ["trimmed-mean", "multi-krum"])
def test_threads_share_a_rule_and_agree_with_one(monkeypatch, name):
    monkeypatch.setattr(blocks, "_THREAD_SHARE", 1000)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    rows = torch.randn(40, 5001, generator=torch.Generator().manual_seed(0))
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(aggregate(name, rows))
    torch.testing.assert_close(*results)
