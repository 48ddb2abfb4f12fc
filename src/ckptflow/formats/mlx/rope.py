"""RoPE, where mlx-lm reads it otherwise than transformers does."""

from math import log

import msgspec

from ckptflow.bindings import Fixed, Require
from ckptflow.bindings.hf_rope import SHARE, Rope
from ckptflow.bindings.keys import Config
from ckptflow.spec import Settings
from ckptflow.spec.rope import Yarn, yarn_mscale


def _yarns(settings: Settings) -> list[Yarn]:
    return [found for path in ("rope.scaling", "local_rope.scaling") if isinstance(found := settings[path], Yarn)]


def _whole_ramp(settings: Settings) -> str | None:
    if not all(yarn.truncate for yarn in _yarns(settings)):
        return "rope_scaling has truncate false, but the format always rounds the ends of yarn's ramp"
    return None


def _reachable_amplitude(settings: Settings) -> str | None:
    if any(yarn.factor <= 1 and yarn.amplitude != 1 for yarn in _yarns(settings)):
        return "rope_scaling has an attention_factor, which the format lacks unless the factor is above 1"
    return None


TRUNCATED_YARN = Require("truncate", _whole_ramp)
YARN_AMPLITUDE = Require("attention_factor", _reachable_amplitude)
UNSCALED_ROPE = Fixed("rope.scaling", None)


class RopeParameters(Rope):
    """For a model file that knows only transformers 5's spelling."""

    def write(self, settings: Settings) -> Config:
        config = super().write(settings)
        scaling = config.pop("rope_scaling") or {"rope_type": "default"}
        return {"rope_parameters": scaling | {key: config[key] for key in ("rope_theta", SHARE)}}


def for_both_programs(fields: Config) -> Config:
    """With each yarn in it respelled. mlx-lm ignores `attention_factor`, and obeys either mscale by itself."""
    fields = {key: for_both_programs(value) if isinstance(value, dict) else value for key, value in fields.items()}
    if fields.get("rope_type") != "yarn" or (yarn := msgspec.convert(fields, Yarn)).factor <= 1:
        return fields
    divisor = yarn_mscale(yarn.factor, yarn.mscale_all_dim or 0)
    if yarn.amplitude == yarn_mscale(yarn.factor, fields.get("mscale", 1)) / divisor:
        return fields
    return fields | {"mscale": (yarn.amplitude * divisor - 1) / (0.1 * log(yarn.factor))}
