import numpy as np
import torch

from fobor.network.merging import Groups
from fobor.network.summaries import summarise

GRID = 6


def test_each_summary_follows_its_formula():
    tokens = torch.randn(2, GRID**2, 8, generator=torch.Generator().manual_seed(0))
    units = (tokens / tokens.norm(dim=-1, keepdim=True)).numpy()
    x, y = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-1, 1, GRID)] * 2))
    wide, narrow = (np.exp(-(x**2 + y**2) / (2 * width**2)) for width in (0.3, 0.2))
    middle = np.average(units, 1, wide)
    expected = {
        "texture": units.std(1),
        "middle": middle - units.mean(1),
        "middle_texture": np.average((units - middle[:, None]) ** 2, 1, wide) ** 0.5,
        "layout": np.stack([narrow * x, narrow * y]) / narrow.sum() @ units,
    }
    for name, values in summarise(None, tokens, GRID).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5, err_msg=name)


def test_merged_patches_give_what_they_would_if_each_had_its_groups_token():
    random = torch.Generator().manual_seed(0)
    tokens, owners = torch.randn(2, 5, 8, generator=random), torch.randint(5, (2, GRID**2), generator=random)
    members = torch.nn.functional.one_hot(owners, 5).mT.float()
    groups = Groups(members, members.sum(2, keepdim=True), members, 0)
    torch.testing.assert_close(summarise(groups, tokens, GRID), summarise(None, members.mT @ tokens, GRID))
