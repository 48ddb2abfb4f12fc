"""A short convolution between two gates, in the place of attention."""

import msgspec

from ckptflow.records.settings import Count
from ckptflow.spec import names
from ckptflow.spec.names import Shapes, module


class Convolution(msgspec.Struct, frozen=True, kw_only=True):
    kernel: Count = 1
    bias: bool = False

    def shapes(self, width: int) -> Shapes:
        return (
            module(names.CONV_IN, 3 * width, width, bias=self.bias)
            | module(names.CONV_KERNEL, width, self.kernel, bias=self.bias)
            | module(names.CONV_OUT, width, width, bias=self.bias)
        )
