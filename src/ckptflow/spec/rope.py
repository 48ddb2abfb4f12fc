"""Rotary positions. A scaling's fields have the names that transformers gives them."""

from math import log

import msgspec

from ckptflow.records.settings import Count, Real


class _Scaling(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="rope_type"):
    factor: Real


class Linear(_Scaling, frozen=True, tag="linear"):
    pass


class Dynamic(_Scaling, frozen=True, tag="dynamic"):
    pass


class Llama3(_Scaling, frozen=True, tag="llama3"):
    low_freq_factor: Real
    high_freq_factor: Real
    original_max_position_embeddings: Count

    def __post_init__(self) -> None:
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("llama3 scaling needs a low_freq_factor no higher than its high_freq_factor")


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * log(max(1.0, factor))


class Yarn(_Scaling, frozen=True, tag="yarn"):
    original_max_position_embeddings: Count
    attention_factor: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        """What the turned dimensions of Q and K are multiplied by. Three fields can state it."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return yarn_mscale(self.factor, self.mscale) / yarn_mscale(self.factor, self.mscale_all_dim)
        return yarn_mscale(self.factor)


class LongRope(_Scaling, frozen=True, tag="longrope"):
    """A divisor for each frequency, in short texts and in long ones. `factor` is always 1."""

    original_max_position_embeddings: Count
    short_factor: tuple[Real, ...]
    long_factor: tuple[Real, ...]
    attention_factor: Real


class Proportional(_Scaling, frozen=True, tag="proportional"):
    """The frequencies of a whole head, of which only the highest turn."""

    partial_rotary_factor: float


Scaling = Linear | Dynamic | Llama3 | Yarn | LongRope | Proportional


def llama3(factor: float, original: int = 8192) -> Llama3:
    """With the bands that every published LLaMA has."""
    return Llama3(factor, 1.0, 4.0, original)


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    dim: Count  # how many dimensions of a head are turned
    theta: Real = 10000.0
    scaling: Scaling | None = None
    interleaved: bool = False  # neighbouring dimensions turn together, not those half a head apart

    @property
    def is_scaled_in_bands(self) -> bool:
        return isinstance(self.scaling, Llama3)
