import open_clip
import pytest
import torch
import torch.nn.functional as F

from fobor.inputs.datasets.naming import words_of
from fobor.toolkit import text
from fobor.toolkit.pretrained_clip import load_clip
from fobor.toolkit.prompts import Prompts
from fobor.toolkit.settings import Settings

CPU = torch.device("cpu")
NAMES = ["red apple", "red apple juice", "pear", "pear", "Ünïcode 漢字", "cafÃ© &amp; tea"]


@pytest.fixture(scope="module")
def both(make_clip):
    name, library = make_clip(quick_gelu=True)
    clip = load_clip(name)
    return clip, lambda sentences: F.normalize(library.encode_text(open_clip.tokenize(sentences)), dim=-1)


@pytest.mark.parametrize("tree_size", [384, 8])
@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("position", "form"), [("end", "a photo of a {}."), ("middle", "a photo {} of a."), ("front", "{} a photo of a.")]
)
def test_packed_prompts_equal_the_librarys_padded_ones(both, position, form, per_class, tree_size, monkeypatch):
    monkeypatch.setattr(text, "TOKENS_A_TREE", tree_size)
    monkeypatch.setattr(text, "TREES_HELD", 2)
    clip, encode = both
    prompts = Prompts(
        clip, NAMES, Settings(initial_words="a photo of a", name_position=position, per_class=per_class), CPU
    )
    context = prompts.initial_context(torch.Generator()).requires_grad_()
    tuned = prompts.tuned(context)
    torch.testing.assert_close(tuned, encode([form.format(name) for name in NAMES]), atol=1e-5, rtol=0)
    tuned[:, 0].sum().backward()
    assert context.grad.abs().sum(1).min() > 0


def test_the_shared_context_is_encoded_once(both):
    (tree,) = both[0].text.pack(Prompts(both[0], ["cat", "dog", "cow"], Settings(), CPU).learned)
    assert len(tree.tokens) == 1 + 16 + 3 * 3


def test_a_name_longer_than_the_context_is_cut(both):
    prompts = Prompts(both[0], ["very " * 200 + "long"], Settings(), CPU)
    assert len(prompts.learned[0]) == 77
    assert prompts.frozen().isfinite().all()


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("Granny_Smith", "Granny Smith"),
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("GoldenRetriever", "Golden Retriever"),
        ("n01440764", "n01440764"),
        ("1.5 litre milk", "1.5 litre milk"),
        ("0", "0"),
        ("_", "_"),
    ],
)
def test_words_of_a_folder(folder, words):
    assert words_of(folder) == words
