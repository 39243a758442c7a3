import itertools

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import wmeval_sdk as wm
from wmeval_plugins.video.distances import (
    ConcatenatedRows,
    compute_frechet_influences,
    compute_grouped_kernel_distance,
    frechet_distance,
    kernel_distance,
)

sizes = st.integers(2, 24)


@given(sizes, sizes, st.integers(1, 12), st.integers(0, 99))
def test_frechet_distance_matches_closed_forms_and_is_symmetric(n, m, d, seed):
    random = np.random.default_rng(seed)
    a, b, rotation = random.normal(size=(n, d)), random.normal(size=(m, d)), np.linalg.qr(random.normal(size=(d, d)))[0]
    assert 0 <= frechet_distance(a, a[::-1]) < 1e-12
    stretched = 3 * (a - a.mean(0)) + a.mean(0) + 0.5
    assert frechet_distance(a, stretched) == pytest.approx(d / 4 + 4 * a.var(0, ddof=1).sum(), abs=1e-10)
    assert frechet_distance(b @ rotation + 5, a @ rotation + 5) == pytest.approx(frechet_distance(a, b), abs=1e-10)


@pytest.mark.parametrize("ddof", [0, 1])
def test_frechet_distance_equals_matrix_root_and_preserves_input(ddof):
    a, b = np.random.default_rng(0).gamma(2, size=(2, 200, 12))
    first, second = np.cov(a.T, ddof=ddof), np.cov(b.T, ddof=ddof)
    root = scipy.linalg.sqrtm(first @ second).real
    expected, before = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second - 2 * root), a.copy()
    assert frechet_distance(torch.from_numpy(a), b, ddof=ddof) == pytest.approx(expected, rel=1e-10)
    np.testing.assert_array_equal(a, before)


@pytest.mark.parametrize(("n", "m", "d"), [(6, 9, 20), (30, 20, 4), (30, 5, 8)])
def test_frechet_influences_equal_finite_differences(n, m, d):
    random = np.random.default_rng(1)
    a, b = random.normal(size=(n, d)), random.normal(1, 2, size=(m, d))

    def compute_weighted_distance(weights):
        parts = []
        for rows, set_weights in zip((a, b), np.split(weights, [n]), strict=True):
            mean = set_weights @ rows / set_weights.sum()
            parts += [mean, (rows - mean) * np.sqrt(set_weights / set_weights.sum())[:, None]]
        mean_a, x, mean_b, y = parts
        return np.sum((mean_a - mean_b) ** 2) + np.sum(x**2) + np.sum(y**2) - 2 * np.linalg.norm(x @ y.T, "nuc")

    derivatives = [
        (compute_weighted_distance(1 + step) - compute_weighted_distance(1 - step)) / 2e-5
        for step in 1e-5 * np.eye(n + m)
    ]
    np.testing.assert_allclose(np.concatenate(compute_frechet_influences(a, b, ddof=0)), derivatives, atol=1e-6)


@pytest.mark.parametrize(("n", "m", "d", "rank"), [(6, 9, 20, 20), (30, 20, 4, 4), (5, 30, 8, 8), (30, 41, 8, 3)])
def test_frechet_distance_is_independent_of_chunk_size(n, m, d, rank, monkeypatch):
    random = np.random.default_rng(2)
    a, b = random.normal(size=(n, rank)) @ random.normal(size=(rank, d)), random.normal(1, 2, size=(m, d))
    x, y = ((rows - rows.mean(0)) / np.sqrt(len(rows) - 1) for rows in (a, b))
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(x**2) + np.sum(y**2) - 2 * np.linalg.norm(x @ y.T, "nuc")
    unchunked = np.concatenate(compute_frechet_influences(a, b))
    monkeypatch.setattr("wmeval_plugins.video.distances._ROW_CHUNK_SIZE", 4)
    assert frechet_distance(list(a), list(b)) == pytest.approx(expected, rel=1e-10)
    np.testing.assert_allclose(np.concatenate(compute_frechet_influences(list(a), list(b))), unchunked, atol=1e-6)


def test_kernel_distance_matches_definition(monkeypatch):
    monkeypatch.setattr("wmeval_plugins.video.distances._ROW_CHUNK_SIZE", 4)
    a, b = np.split(np.random.default_rng(0).normal(size=(15, 3)), [9])
    groups_a, groups_b = np.repeat([0, 1, 2, 3], [1, 2, 3, 3]), np.repeat([3, 4, 5], 2)

    def compute_reference(left, right):
        def average_kernel(xs, ys):
            return np.mean([(x @ y / 3 + 1) ** 3 for (x, i), (y, j) in itertools.product(xs, ys) if i != j])

        return average_kernel(left, left) + average_kernel(right, right) - 2 * average_kernel(left, right)

    def label_sets(first, second, without=-1):
        return ([pair for pair in zip(*side, strict=True) if pair[1] != without] for side in ((a, first), (b, second)))

    assert kernel_distance(a, b) == pytest.approx(compute_reference(*label_sets(range(9), range(9, 15))))
    value, without = compute_grouped_kernel_distance(a, b, groups_a, groups_b)
    assert value == pytest.approx(compute_reference(*label_sets(groups_a, groups_b)))
    np.testing.assert_allclose(
        without, [compute_reference(*label_sets(groups_a, groups_b, group)) for group in range(6)]
    )


@pytest.mark.parametrize("a", [np.ones((1, 3)), np.ones((4, 2)), np.ones(3), np.full((4, 3), np.nan)])
@pytest.mark.parametrize("distance", [frechet_distance, kernel_distance])
def test_distance_rejects_invalid_features(a, distance):
    with pytest.raises(wm.UserError, match="features"):
        distance(a, np.ones((4, 3)))


@given(st.lists(st.integers(1, 5), min_size=1), st.data())
def test_concatenated_rows_slice_equals_array_slice(lengths, data):
    vectors = np.arange(2 * sum(lengths)).reshape(-1, 2)
    concatenated = ConcatenatedRows(np.split(vectors, np.cumsum(lengths)[:-1]))
    start = data.draw(st.integers(0, len(vectors) - 1))
    rows = slice(start, data.draw(st.integers(start + 1, len(vectors) + 3)))
    assert (len(concatenated), concatenated[rows].tolist()) == (len(vectors), vectors[rows].tolist())
