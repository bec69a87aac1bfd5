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
    monkeypatch.setattr(text, "pack", text.pack.__wrapped__)  # its cache would ignore the size
    clip, encode = both
    prompts = Prompts(
        clip, NAMES, Settings(initial_words="a photo of a", name_position=position, per_class=per_class), CPU
    )
    context = prompts.initial_context(torch.Generator()).requires_grad_()
    tuned = prompts.tuned(context)
    torch.testing.assert_close(tuned, encode([form.format(name) for name in NAMES]), atol=1e-5, rtol=0)
    tuned[:, 0].sum().backward()
    assert context.grad.abs().sum(1).min() > 0


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_contexts_that_share_a_pass_get_what_each_would_alone(family, per_class, both, tiny_siglip, monkeypatch):
    monkeypatch.setattr("fobor.toolkit.prompts.fast_dtype", lambda _: None)
    clip = both[0] if family == "clip" else load_clip(tiny_siglip[0])
    prompts = Prompts(clip, NAMES, Settings(context=3, per_class=per_class), CPU)
    start = prompts.initial_context(generator := torch.Generator().manual_seed(0))
    contexts = start + 0.02 * torch.randn(3, *start.shape, generator=generator)
    together = prompts.tuned(contexts, start, [3, 0])
    torch.testing.assert_close(together, torch.stack([prompts.tuned(each, start)[[3, 0]] for each in contexts]))
    assert not torch.allclose(together[0], together[1], atol=1e-3)


def test_the_shared_context_is_encoded_once(both):
    (tree,) = text.pack(tuple(Prompts(both[0], ["cat", "dog", "cow"], Settings(), CPU).learned), CPU)
    assert len(tree.tokens) == 1 + 16 + 3 * 3


def test_the_generic_feature_is_worked_out_once_for_each_encoder(tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("FOBOR_CACHE", str(tmp_path))
    prompts, counts = Prompts(load_clip(tiny_siglip[0]), ["pear"], Settings(context=1), CPU), []
    prompts.text.register_forward_pre_hook(lambda _, arguments: counts.append(len(arguments[0])))
    first, again = prompts.generic(), prompts.generic()
    assert torch.equal(first, again)
    assert counts == [1, 1, 1]  # the tiny vocabulary has one such word: a fingerprint, the mean, and a fingerprint
    prompts.text.projection.bias.data = prompts.text.projection.bias + 1
    assert not torch.allclose(prompts.generic(), first, atol=1e-2)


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
