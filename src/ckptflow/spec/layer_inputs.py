"""Per-layer embeddings: each layer ends by mixing in a short embedding of the token that is its own."""

import msgspec

from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module
from ckptflow.spec.parts import Size


class LayerInputs(msgspec.Struct, frozen=True, kw_only=True):
    vocab: Size
    width: Size = 0

    def input_shapes(self, width: int, layers: int) -> Shapes:
        if not self.width:
            return {}
        return (
            module(names.LAYER_EMBEDDING, self.vocab, layers * self.width)
            | module(names.LAYER_PROJECTION, layers * self.width, width)
            | module(names.LAYER_PROJECTION_NORM, self.width)
        )

    def shapes(self, width: int) -> Shapes:
        if not self.width:
            return {}
        gate, out = module(names.LAYER_INPUT_GATE, self.width, width), module(names.LAYER_INPUT_OUT, width, self.width)
        return gate | out | module(names.LAYER_INPUT_NORM, width)
