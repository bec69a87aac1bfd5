import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from fobor.calib.folds import assign_folds
from fobor.calib.fusion import fit_fusion
from fobor.calib.metrics import auroc, fpr95
from fobor.calib.threshold import fit_threshold, photos_needed
from fobor.calib.whitening import MAX_ANCHORS, choose_anchors, fit_whitening

tied_scores = st.lists(st.integers(0, 12), min_size=1, max_size=130).map(np.array)


@given(tied_scores, tied_scores)
def test_metrics_agree_with_scikit_learn(known, unknown):
    truth, scores = np.r_[np.ones(len(known)), np.zeros(len(unknown))], np.r_[known, unknown]
    false_rates, true_rates, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert auroc(known, unknown) == pytest.approx(roc_auc_score(truth, scores))
    assert fpr95(known, unknown) == pytest.approx(false_rates[np.argmax(true_rates >= 0.95)])


@pytest.mark.parametrize(("photos", "accept"), [(8, 0.95), (20, 0.95), (64, 0.95), (320, 0.95), (64, 0.8)])
def test_the_threshold_keeps_its_word(photos, accept):
    random = np.random.default_rng(0)
    new = np.sort(-random.gumbel(size=50_000))  # known scores have a long low tail
    fits = [fit_threshold(-random.gumbel(size=photos), accept) for _ in range(1000)]
    passed = np.array([1 - np.searchsorted(new, fit.value) / len(new) for fit in fits])
    assert passed.mean() == pytest.approx(max(accept, fits[0].expected), abs=0.015)
    assert accept - 0.015 < passed.mean() < accept + 0.035
    assert np.mean(passed >= fits[0].low) >= 0.92
    assert (fits[0].expected < accept - 1e-9) == (photos < photos_needed(accept))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=1, max_size=60))
def test_every_fold_keeps_groups_whole_and_leaves_each_class_a_photo(photos):
    labels, numbers = np.array(photos).T
    groups = 100 * labels + numbers
    folds = assign_folds(labels, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    for count in (2, 4, 8):
        assert all(set(labels[(folds < 0) | (folds % count != fold)]) == set(labels) for fold in range(count))


def test_a_term_that_knows_nothing_gets_no_weight():
    random, labels = np.random.default_rng(0), np.arange(80) % 5
    terms = random.normal(size=(80, 2, 5))
    terms[np.arange(80), 1, labels] += 5
    name, distance = fit_fusion(terms, labels, ("name", "global_distance"))["term_weights"]
    assert name < 1e-3 * distance


def test_with_two_classes_telling_them_apart_earns_no_weight_over_distance():
    random, labels = np.random.default_rng(0), np.arange(80) % 2
    terms = random.normal(size=(80, 2, 2))
    terms[np.arange(80), :, labels] += [40, 4]
    match, distance = fit_fusion(terms, labels, ("global_match", "global_distance"))["term_weights"]
    assert match < distance / 2


@pytest.mark.parametrize("rows", [20, 400])
def test_whitening_damps_the_direction_in_which_a_class_varies(rows):
    random, labels = np.random.default_rng(0), np.arange(rows) % 2
    x = 0.1 * random.normal(size=(rows, 64)) + random.normal(size=(rows, 1))
    fitted = fit_whitening(x, labels)
    along, across = np.stack([np.ones(64), np.resize([1, -1], 64)]) @ (np.eye(64) - fitted["axes"] @ fitted["axes"].T)
    assert np.linalg.norm(along) < 0.4 * np.linalg.norm(across)


def test_anchors_are_bounded_and_spare_small_classes():
    labels = np.repeat([0, 1], [3, 3000])
    _, kept = choose_anchors(np.zeros((3003, 2)), labels)
    assert np.bincount(kept).tolist() == [3, MAX_ANCHORS - 3]
