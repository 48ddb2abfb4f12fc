"""Mixtures of experts, and how a token's experts are chosen."""

from typing import Annotated, Literal

import msgspec

from ckptflow.records.settings import Count, Real
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module
from ckptflow.spec.parts import Size

MAX_EXPERTS = 4096


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the scores of the chosen experts are made to sum to 1
    scale: Real = 1.0  # and then multiplied by this
    weighs_inputs: bool = False  # a score multiplies an expert's input, not its output
    biased_choice: bool = False  # a learned bias steers the choice, and leaves the scores as they are
    groups: Count = 1  # experts are chosen only from the best few groups
    groups_used: Count = 1


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    """Gated MLPs, of which a router picks a few for each token. They take the place of the MLP."""

    width: Count
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_EXPERTS)] = 0
    used: Size = 0
    dense_layers: tuple[int, ...] = ()  # these keep the MLP
    bias: bool = False  # on the router too
    shared_width: Size = 0  # of an expert that every token passes through
    shared_is_routed: bool = False  # its output is weighed by a router of its own
    beside_mlp: bool = False  # the MLP stays, and the two have norms and scales of their own
    swiglu_alpha: Real = 1.0  # the gate is x * sigmoid(alpha * x)
    swiglu_limit: Real | None = None  # both halves are clamped to it, and 1 is added to the linear one

    def shapes(self, width: int, routing: Routing) -> Shapes:
        shapes = module(names.ROUTER, self.count, width, bias=self.bias)
        shapes |= {f"{names.ROUTER_CHOICE}.bias": (self.count,)} if routing.biased_choice else {}
        for name in (names.EXPERT_GATE, names.EXPERT_UP):
            shapes |= module(name, self.width, width, bias=self.bias)
        shapes |= module(names.EXPERT_DOWN, width, self.width, bias=self.bias)
        if inner := self.shared_width:
            shapes |= module(names.SHARED_GATE, inner, width) | module(names.SHARED_UP, inner, width)
            shapes |= module(names.SHARED_DOWN, width, inner)
            shapes |= module(names.SHARED_ROUTER, 1, width) if self.shared_is_routed else {}
        if self.beside_mlp:
            shapes |= module(names.EXPERT_SCALES, self.count)
            for name in (names.ROUTER_SCALE, names.EXPERTS_NORM, names.POST_EXPERTS_NORM, names.POST_DENSE_NORM):
                shapes |= module(name, width)
        return shapes
