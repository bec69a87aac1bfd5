import pytest
import torch

from fobor.network.backbones.vit import VisionTransformer
from fobor.network.merging import regroup

OPTIONS = {"grid": 6, "patch": 4, "width": 32, "heads": 2, "hidden": 64, "depth": 6, "out": 16, "quick_gelu": True}
WANTED = ("pooled", "patches", "layers")


def vit(merges):
    torch.manual_seed(0)
    network = VisionTransformer(**OPTIONS, merges=merges).requires_grad_(False)
    network.class_token.normal_()
    network.positions.normal_(std=1e-3)
    return network


def mosaics(kinds):
    """Two images whose 36 tiles are of a few kinds, some common and some rare."""
    generator = torch.Generator().manual_seed(1)
    tiles = torch.randn(kinds, 3, 4, 4, generator=generator)
    chosen = (torch.rand(2, 6, 6, generator=generator) ** 3 * kinds).long()
    return tiles[chosen].permute(0, 3, 1, 4, 2, 5).reshape(2, 3, 24, 24)


@pytest.mark.parametrize(("kinds", "same"), [(5, True), (30, False)])
def test_merging_changes_nothing_while_only_like_patches_are_merged(kinds, same):
    whole, merged = (vit(merges)(mosaics(kinds), WANTED) for merges in ([], [(1, 20), (2, 12), (4, 6)]))
    for name in WANTED:
        assert torch.allclose(merged[name], whole[name], atol=0.02) == same, name


def test_one_odd_patch_among_many_alike_keeps_a_group_of_its_own():
    torch.manual_seed(0)
    tokens = torch.randn(16) + 0.05 * torch.randn(1, 101, 16)
    tokens[0, 1 + 42] = 0.5 * torch.randn(16)
    groups = regroup(None, tokens, tokens, 4)
    own = groups.members[0, :, 42].argmax()
    assert groups.sizes[0, own].item() == pytest.approx(1, abs=1e-3)
    assert groups.sizes.sum().item() == pytest.approx(100, abs=1e-2)
    torch.testing.assert_close(groups.merge(tokens)[0, [0, 1 + own]], tokens[0, [0, 1 + 42]])
