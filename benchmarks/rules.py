"""The rules beside ByzFL and plain torch: the same results, and how much sooner.

Run benchmarks/install_peers.sh first.
"""

import sys
from collections.abc import Callable
from functools import partial

import psutil
import torch
from common import PEERS, Ratio, arguments, report, seconds

from peerward import aggregate
from peerward.core.machine import keep_freed_memory

SIZE = 545_098
# A fresh QR for each chunk takes minutes on a whole state, and its cost is the same for each
# chunk. So both rotations are timed on this many chunks.
QR_CHUNKS = 48


def inputs(n: int, size: int = SIZE) -> torch.Tensor:
    """States that share a model and differ by updates of unlike lengths."""
    rng = torch.Generator().manual_seed(n)
    spread = 0.01 + 0.02 * torch.rand(n, 1, generator=rng)
    return (
        torch.randn(n, size, generator=rng)
        .mul_(spread)
        .add_(0.05 * torch.randn(size, generator=rng))
    )


def agreement() -> dict[str, float]:
    """The largest difference from ByzFL. Its Krum counts n − f − 1 neighbours where the paper
    has n − f − 2, so it is given f + 1. Its Multi-Krum cannot be matched in both that count and
    the number that it keeps; at equal f it agrees as long as the two counts rank alike."""
    import byzfl

    x, f = inputs(20, 5000), 4
    clipping = byzfl.CenteredClipping(L=3, tau=1.0)
    clipping.m = x[0].clone()  # Its constructor refuses a starting point.
    pairs = {
        "mean": (aggregate("mean", x), byzfl.Average()(x)),
        "median": (aggregate("median", x), byzfl.Median()(x)),
        "trimmed-mean": (aggregate("trimmed-mean", x, f=f), byzfl.TrMean(f)(x)),
        "krum": (aggregate("krum", x, f=f), byzfl.Krum(f + 1)(x)),
        "multi-krum": (aggregate("multi-krum", x, f=f), byzfl.MultiKrum(f)(x)),
        "geometric-median": (aggregate("geometric-median", x), byzfl.GeometricMedian(1e-6, 200)(x)),
        "centered-clipping": (
            aggregate("centered-clipping", x, radius=1.0, iterations=3),
            clipping(x),
        ),
    }
    gaps = {name: float((ours - theirs).abs().max()) for name, (ours, theirs) in pairs.items()}
    if max(gaps.values()) > 1e-5:
        raise SystemExit(f"A rule disagrees with ByzFL: {gaps}")
    return gaps


def speeds(n: int) -> list[Ratio]:
    import byzfl

    x, f, slow = inputs(n), n // 5, partial(seconds, repeats=3 if n < 50 else 1, warm=n < 50)
    peers: dict[str, tuple[Callable[..., object], dict[str, float]]] = {
        "median": (byzfl.Median(), {}),
        "trimmed-mean": (byzfl.TrMean(f), {}),
        "multi-krum": (byzfl.MultiKrum(f), {}),
        "geometric-median": (byzfl.GeometricMedian(0.1, 3), {"smoothing": 0.1, "iterations": 3}),
    }
    by_sort = slow(lambda: x.sort(0).values[f : n - f].mean(0))
    ratios = []
    for name, (theirs, options) in peers.items():
        ours = seconds(partial(aggregate, name, x, **options))  # type: ignore[arg-type]
        ratios.append(
            Ratio(f"ByzFL / ours, {name}, n={n}", slow(partial(theirs, x)), ours, "s", at_least=5)
        )
        if name in ("median", "trimmed-mean"):
            ratios.append(
                Ratio(f"torch.sort / ours, {name}, n={n}", by_sort, ours, "s", at_least=5)
            )
    ratios.append(
        Ratio(
            f"swb / torch.sort, n={n}", slow(lambda: aggregate("swb", x)), by_sort, "s", at_most=4
        )
    )

    part, results = x[:, : 512 * QR_CHUNKS].contiguous(), {}

    def swb(rotation: str) -> None:
        results[rotation] = float((aggregate("swb", part, rotation=rotation) - part.mean(0)).norm())

    qr, fast = seconds(partial(swb, "qr"), 1, warm=False), seconds(partial(swb, "hadamard"))
    return [
        *ratios,
        Ratio(f"swb with QR / swb, n={n}", qr, fast, "s", at_least=20),
        Ratio(
            f"error of swb / with QR, n={n}", results["hadamard"], results["qr"], "", at_most=1.05
        ),
    ]


def memory() -> Ratio:
    """Run first, so that the process's peak is this one's."""
    import resource

    before = psutil.Process().memory_info().rss
    x = inputs(500)
    aggregate("swb", x)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return Ratio("peak memory of swb / its 500 inputs", peak / 1e6, x.nbytes / 1e6, "MB", at_most=2)


if __name__ == "__main__":
    out = arguments(__doc__).out
    sys.path.append(str(PEERS / "byzfl"))
    keep_freed_memory()
    report(out, "rules", [memory(), *speeds(20), *speeds(100)], difference_from_byzfl=agreement())
