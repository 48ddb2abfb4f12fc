"""Rotary positions. A scaling's fields have the names that transformers gives them."""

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
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("llama3 scaling needs a low_freq_factor below its high_freq_factor")


class Yarn(_Scaling, frozen=True, tag="yarn"):
    original_max_position_embeddings: Count
    attention_factor: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


Scaling = Linear | Dynamic | Llama3 | Yarn


def llama3(factor: float, original: int = 8192) -> Llama3:
    """With the bands that every published LLaMA has."""
    return Llama3(factor, 1.0, 4.0, original)


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    dim: Count  # how many dimensions of a head are turned
    theta: Real = 10000.0
    scaling: Scaling | None = None
