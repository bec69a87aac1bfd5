import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from fobor.calib.folds import assign_folds
from fobor.calib.fusion import fit_fusion
from fobor.calib.metrics import auroc, fpr95
from fobor.calib.threshold import count_interval, coverage_interval, fit_threshold, photos_needed
from fobor.head.forward import Head, fuse
from fobor.head.ops import NUMPY
from fobor.head.spec import Examples, HeadSpec
from fobor.head.tensors import ModelTensors
from fobor.head.terms.kernel_ridge import MAX_ANCHORS, choose_anchors
from fobor.head.whitening import fit_whitening

tied_scores = st.lists(st.integers(0, 12), min_size=1, max_size=130).map(np.array)


@given(tied_scores, tied_scores)
def test_metrics_agree_with_scikit_learn(known, unknown):
    truth, scores = np.r_[np.ones(len(known)), np.zeros(len(unknown))], np.r_[known, unknown]
    false_rates, true_rates, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert auroc(known, unknown) == pytest.approx(roc_auc_score(truth, scores))
    assert fpr95(known, unknown) == pytest.approx(false_rates[np.argmax(true_rates >= 0.95)])


def passed_by(estimate, photos, draw):
    """The share of new scores that pass, for each of many small samples."""
    random = np.random.default_rng(0)
    new = np.sort(draw(random, 50_000))
    return 1 - np.searchsorted(new, [estimate(draw(random, photos)) for _ in range(300)]) / len(new)


def long_low_tail(random, count):
    return -random.gumbel(size=count)


def normal(random, count):
    return random.normal(size=count)


@pytest.mark.parametrize("draw", [normal, long_low_tail])
@pytest.mark.parametrize(
    ("photos", "accept"), [(8, 0.95), (20, 0.95), (64, 0.95), (320, 0.95), (64, 0.8), (2000, 0.99)]
)
def test_the_threshold_keeps_its_word(photos, accept, draw):
    passed = passed_by(lambda scores: fit_threshold(scores, accept), photos, draw)
    expected, low, _ = coverage_interval(accept, photos)
    assert passed.mean() == pytest.approx(accept, abs=0.03 if photos < 20 else 0.015 if photos < 64 else 0.01)
    assert np.mean(passed >= low) >= 0.88
    assert (expected < accept - 1e-9) == (photos < photos_needed(accept))


def test_the_threshold_swings_less_than_a_plain_quantile():
    samples = np.random.default_rng(0).normal(size=(300, 20))
    ours = np.array([fit_threshold(scores, 0.95) for scores in samples])
    assert ours.std() < 0.85 * np.quantile(samples, 0.05, axis=1, method="weibull").std()


def test_copies_that_share_a_weight_count_as_one_score():
    scores = np.sort(np.random.default_rng(0).normal(size=40))
    copies = np.r_[np.full(50, scores[-1]), scores[:-1]], np.r_[np.full(50, 1 / 50), np.ones(39)]
    assert fit_threshold(copies[0], 0.95, copies[1]) == pytest.approx(fit_threshold(scores, 0.95))


@pytest.mark.parametrize(("hits", "total"), [(0, 24), (3, 16), (188, 200), (24, 24)])
def test_a_counts_interval_is_jeffreyss(hits, total):
    low, high = stats.beta.ppf([0.05, 0.95], hits + 0.5, total - hits + 0.5)
    assert count_interval(hits, total) == pytest.approx((low * (hits > 0), high if hits < total else 1), abs=1e-3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=1, max_size=60))
def test_every_fold_keeps_groups_whole_and_leaves_each_class_a_photo(photos):
    labels, numbers = np.array(photos).T
    groups = 100 * labels + numbers
    for count in (2, 8, 16):
        folds = assign_folds(labels, groups, count)
        assert all(len(set(folds[groups == group])) == 1 for group in groups)
        assert all(set(labels[folds != fold]) == set(labels) for fold in range(count))


def weights_of(terms, labels, names):
    head = Head(HeadSpec("fused", terms.shape[2], names), ModelTensors(frozen=np.ones((terms.shape[2], 1))))
    return fit_fusion(head, terms, labels, terms[:0]).weights[:, 0]


def test_a_term_that_knows_nothing_gets_no_weight():
    random, labels = np.random.default_rng(0), np.arange(80) % 5
    terms = random.normal(size=(80, 2, 5))
    terms[np.arange(80), 1, labels] += 5
    name, distance = weights_of(terms, labels, ("name", "global_distance"))
    assert name < 1e-3 * distance


def test_with_two_classes_telling_them_apart_earns_no_weight_over_distance():
    random, labels = np.random.default_rng(0), np.arange(80) % 2
    terms = random.normal(size=(80, 2, 2))
    terms[np.arange(80), :, labels] += [40, 4]
    match, distance = weights_of(terms, labels, ("global_match", "global_distance"))
    assert match < distance / 2


def test_examples_do_not_give_weight_to_a_tuned_prompt_that_is_only_shifted():
    random, labels = np.random.default_rng(0), np.arange(80) % 5
    terms, unknown = random.normal(size=(80, 2, 5)), random.normal(size=(60, 2, 5)) - [[14], [0]]
    terms[np.arange(80), 1, labels] += 5
    head = Head(HeadSpec("fused", 5, ("prompt", "global_distance")), ModelTensors(text=np.ones((5, 1))))
    prompt, distance = fit_fusion(head, terms, labels, unknown).weights[:, 0]
    assert prompt < 1e-3 * distance


def test_a_frame_with_no_odd_patch_gets_little_credit_for_that():
    terms = np.random.default_rng(0).normal(size=(200, 2, 1)).astype(np.float32)
    fusion = fit_fusion(Head(HeadSpec("fused", 1, ("global_distance", "local"))), terms, np.zeros(200, int), terms[:0])
    blank, defect = fuse(NUMPY, np.float32([[[-9], [9]], [[0], [-9]]]), fusion).terms.sum(1)
    # The terms count 1 to 8, and `local` gives credit for at most half a deviation.
    assert (blank, defect) == (pytest.approx((-9 + 8 * 0.5) / 9, abs=0.1), pytest.approx(-8, rel=0.1))


@pytest.mark.parametrize("rows", [20, 400])
def test_whitening_damps_the_direction_in_which_a_class_varies(rows):
    random, labels = np.random.default_rng(0), np.arange(rows) % 2
    x = 0.1 * random.normal(size=(rows, 64)) + random.normal(size=(rows, 1))
    fitted = fit_whitening(Examples(x, labels, np.ones(rows)), HeadSpec("fused", 2, (), constants={"shrinkage": 0.85}))
    along, across = np.stack([np.ones(64), np.resize([1, -1], 64)]) @ (np.eye(64) - fitted.axes @ fitted.axes.T)
    assert np.linalg.norm(along) < 0.4 * np.linalg.norm(across)


def test_anchors_are_bounded_and_spare_small_classes():
    labels = np.repeat([0, 1], [3, 3000])
    _, kept = choose_anchors(Examples(np.random.default_rng(0).normal(size=(3003, 16)), labels, np.ones(3003)))
    assert np.bincount(kept).tolist() == [3, MAX_ANCHORS - 3]
