"""Training on a GPU."""

import pytest
import torch

import fobor

pytestmark = pytest.mark.gpu


def test_training_repeats_for_a_seed_and_is_close_to_the_cpu(tiny_clip, task, tmp_path, monkeypatch):
    def train(name, device):
        monkeypatch.setenv("FOBOR_CACHE", str(tmp_path / f"{name}-cache"))
        return fobor.train(task / "train", tmp_path / name, backbone=tiny_clip, device=device).texts()

    first, again, on_cpu = train("first", "cuda"), train("again", "cuda"), train("on-cpu", "cpu")
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    moved = (on_cpu["text"] - on_cpu["frozen"]).norm()
    assert (first["text"] - on_cpu["text"]).norm() < 0.1 * moved
