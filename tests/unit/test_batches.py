"""Statistics of sampled batches, against formulas worked out by hand."""

import math

import numpy as np
import pytest

from slotviz.core.setup import BINARY, CATEGORICAL, SPARSE, SQUARED, LossFacts
from slotviz.numerics import batches
from slotviz.numerics.jumps import JumpDetector

RNG = np.random.default_rng(0)


def test_a_spread_leaves_out_what_is_not_finite_and_names_the_features():
    first, second = np.array([[1.0, 0, 300], [3, 0, np.nan]]), np.array([[2.0, 0, 400]] * 2)
    spread = batches.spread_of([first, second], (3,))
    assert (spread.rows, spread.low, spread.high, spread.nonfinite) == (4, 0, 400, 1)
    assert spread.mean == pytest.approx(1108 / 11)
    assert (spread.largest_feature[0], spread.smallest_feature) == (2, (0, math.sqrt(18 / 4)))
    assert spread.is_whole


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_uniform_guess_scores_the_logarithm_of_the_classes(from_logits):
    labels = np.arange(400)[:, None] % 10
    outputs = np.full((200, 10), 3.0 if from_logits else 0.1)
    for name, truth in ((SPARSE, labels), (CATEGORICAL, np.eye(10)[labels[:, 0]])):
        found = batches.scores(LossFacts(name, from_logits=from_logits), truth, outputs)
        assert found == pytest.approx((math.log(10), math.log(10)), 1e-4)


def test_the_constant_for_uneven_classes_scores_their_entropy():
    labels = (np.arange(600)[:, None] % 10 == 0) * 1.0
    entropy = -0.1 * math.log(0.1) - 0.9 * math.log(0.9)
    now, baseline = batches.scores(LossFacts(BINARY), labels, np.full((200, 1), 0.5))
    assert (now, baseline) == pytest.approx((math.log(2), entropy), 1e-2)


def test_a_sample_of_many_classes_does_not_flatter_the_constant():
    labels = RNG.integers(1000, size=(300, 1))
    _, baseline = batches.scores(LossFacts(SPARSE), labels, np.full((100, 1000), 1e-3))
    assert baseline == pytest.approx(math.log(1000), 1e-2)  # Their own counts would give 5.5.


def test_the_constant_for_numbers_scores_their_variance():
    labels = RNG.normal(5, 2, size=(500, 1))
    now, baseline = batches.scores(LossFacts(SQUARED), labels, labels[-100:])
    assert (now, baseline) == pytest.approx((0, labels.var()), abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (LossFacts(BINARY, is_weighted=True), np.arange(100) % 2),
        (LossFacts(BINARY, is_custom=True), np.arange(100) % 2),
        (LossFacts(BINARY), np.arange(100) < 2),
        (LossFacts(BINARY), np.arange(100) % 3),
        (LossFacts(SQUARED), np.ones(100)),
    ],
)
def test_there_is_no_baseline_where_it_would_mislead(loss, labels):
    assert batches.scores(loss, labels[:, None] * 1.0, np.full((50, 1), 0.5)) is None


def test_sorted_batches_are_told_from_a_common_class():
    classes = np.repeat(np.arange(4.0), 64)
    assert batches.are_sorted(np.split(classes, 8))
    assert not batches.are_sorted(np.split(RNG.permutation(classes), 8))
    assert not batches.are_sorted(np.split((RNG.random(256) < 0.01) * 1.0, 8))


def test_the_shift_of_labels_is_the_share_that_would_have_to_move():
    training, validation = np.repeat([0.0, 1], 50)[:, None], np.repeat([1.0, 2], 20)[:, None]
    assert batches.label_shift(training, validation) == 0.5
    assert batches.label_shift(training, training) == 0


def test_a_jump_is_seen_once_and_noise_is_not():
    losses = 2.4 + 0.1 * RNG.normal(size=300)
    losses[[1, 200]] = 40, 7.1
    detector = JumpDetector()
    assert [at for at, loss in enumerate(losses) if detector.sees_jump(loss)] == [1, 200]


def test_the_noise_of_a_loss_near_zero_is_seldom_a_jump_but_a_leap_above_it_is():
    losses = np.r_[np.geomspace(2.3, 0.01, 200), np.random.default_rng(0).lognormal(-6, 1.5, 3000)]
    losses[2000] = 4.1 * losses[1947:2000].max()
    detector = JumpDetector()
    seen = [at for at, loss in enumerate(losses) if detector.sees_jump(loss)]
    assert 2000 in seen
    assert all(losses[at] > 4 * losses[at - 25 : at].max() for at in seen)
