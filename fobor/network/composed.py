"""The encoder and the head as one module, as the served graph has them."""

from typing import Any

import msgspec
from torch import Tensor, nn

from fobor.head.spec import HeadSpec
from fobor.network.encoder import Encoder, EncoderSpec
from fobor.network.head import HeadModule


class Network(nn.Module):
    """uint8 [B, side, side, 3] -> the named outputs of the head, or with no head, of the encoder."""

    def __init__(
        self,
        encoder: dict[str, Any],
        encoder_weights: dict[str, Tensor],
        head: dict[str, Any] | None,
        head_weights: dict[str, Tensor],
        outputs: tuple[str, ...],
    ) -> None:
        """It is built from the specs and the tensors that a bundle stores."""
        super().__init__()
        self.encoder, self.outputs = Encoder(msgspec.convert(encoder, EncoderSpec), encoder_weights), outputs
        self.head = HeadModule(msgspec.convert(head, HeadSpec), head_weights) if head else None

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        results = self.encoder(pixels)
        if self.head:
            results = self.head(**results)
        return {name: results[name] for name in self.outputs}
