"""Each rule written straight from its definition, in float64, to check the fast ones against.

`x` is n×d. Row 0 is the node's own, and the rows are updates.
"""

import numpy as np
from numpy.linalg import norm
from scipy.linalg import hadamard


def mean(x, f):
    return x.mean(0)


def median(x, f):
    return np.median(x, axis=0)


def trimmed_mean(x, f):
    return np.sort(x, axis=0)[f : len(x) - f].mean(0)


def _by_krum_score(x, f):
    def score(row):
        return sum(sorted(norm(row - other) ** 2 for other in x)[1 : max(1, len(x) - f - 2) + 1])

    return sorted(range(len(x)), key=lambda i: (score(x[i]), tuple(x[i])))


def krum(x, f):
    return x[_by_krum_score(x, f)[0]]


def multi_krum(x, f):
    return x[_by_krum_score(x, f)[: len(x) - f]].mean(0)


def bulyan(x, f):
    left, picked = list(x), []
    while len(picked) < len(x) - 2 * f:
        picked.append(left.pop(_by_krum_score(np.array(left), f)[0]))
    return np.array(
        [
            np.mean(
                sorted(column, key=lambda v: (abs(v - np.median(column)), v))[: len(picked) - 2 * f]
            )
            for column in np.array(picked).T
        ]
    )


def _cosine(a, b):
    return a @ b / (norm(a) * norm(b))


def _clipped(row, limit):
    return row * min(1, limit / norm(row)) if norm(row) else row


def cos_l2(x, f):
    kept = sorted(x[1:], key=lambda row: -_cosine(row, x[0]))[: len(x) - 1 - f]
    return np.mean([x[0], *(_clipped(row, np.median(norm(x, axis=1))) for row in kept)], axis=0)


def flame(x, f):
    """With room for one cluster only, HDBSCAN keeps the first majority that single links form."""
    groups = [{i} for i in range(len(x))]
    pairs = [(1 - _cosine(x[i], x[j]), i, j) for i in range(len(x)) for j in range(i)]
    for _, i, j in sorted(pairs):
        joined = groups[i] | groups[j]
        if len(joined) > len(x) // 2:
            return np.mean([_clipped(x[k], np.median(norm(x, axis=1))) for k in joined], axis=0)
        for k in joined:
            groups[k] = joined
    raise AssertionError


def fltrust(x, f):
    trust = [max(0, _cosine(row, x[0])) for row in x]
    return sum(t * row * norm(x[0]) / norm(row) for t, row in zip(trust, x, strict=True)) / sum(
        trust
    )


def geometric_median(x, f):
    centre = x.mean(0)
    for _ in range(200):
        centre = np.average(x, axis=0, weights=1 / np.maximum(norm(x - centre, axis=1), 1e-6))
    return centre


def centered_clipping(x, f, iterations=3):
    centre, radius = x[0], np.median(norm(x - x[0], axis=1))
    for _ in range(iterations):
        centre = centre + np.mean([_clipped(row - centre, radius) for row in x], axis=0)
    return centre


def balance(x, f, gamma):
    near = [row for row in x[1:] if norm(row - x[0]) <= gamma * norm(x[0])]
    return (x[0] + np.mean(near, axis=0)) / 2 if near else x[0]


def swb(x, trim, streams, chunk, rotation):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % chunk)])
    total = np.zeros(padded.shape[1])
    for stream in streams:
        for at in range(0, len(total), chunk):
            if rotation == "qr":
                q, r = np.linalg.qr(stream.standard_normal((chunk, chunk)))
                turn = q * np.sign(np.diag(r))
            else:
                signs = np.where(stream.random(chunk) < 0.5, -1, 1)
                turn = np.diag(signs) @ hadamard(chunk) / np.sqrt(chunk)
            assert np.allclose(turn @ turn.T, np.eye(chunk))
            turned = padded[:, at : at + chunk] @ turn
            centre = trimmed_mean(np.sort(turned, axis=1), trim)
            medoid = min(turned, key=lambda row: norm(np.sort(row) - centre))
            total[at : at + chunk] += centre[medoid.argsort().argsort()] @ turn.T
    return total[: x.shape[1]] / len(streams)
