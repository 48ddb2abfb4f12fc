"""RoPE scaling, where mlx-lm reads it otherwise than transformers does."""

from math import log

from ckptflow.bindings import Require
from ckptflow.bindings.keys import Config
from ckptflow.spec import Settings
from ckptflow.spec.rope import Yarn


def _unheld_yarn(settings: Settings) -> str | None:
    for yarn in (settings["rope.scaling"], settings["local_rope.scaling"]):
        if isinstance(yarn, Yarn) and not yarn.truncate:
            return "rope_scaling has truncate false, but the format always rounds the ends of YaRN's ramp"
        if isinstance(yarn, Yarn) and yarn.factor <= 1 and yarn.attention_factor not in (None, 1):
            return "rope_scaling has an attention_factor, which the format lacks unless the factor is above 1"
    return None


YARN_AS_MLX_LM_HAS_IT = Require("yarn", _unheld_yarn)


def for_both_programs(scaling: Config) -> Config:
    """The same function in mlx-lm and in transformers.

    mlx-lm ignores `attention_factor`, and obeys `mscale` or `mscale_all_dim` alone, where transformers needs both.
    """
    scaling = scaling | {"type": scaling["rope_type"]}  # some model files know only the older key
    has_both = scaling.get("mscale") and scaling.get("mscale_all_dim")
    if scaling["type"] != "yarn" or (has_both and "attention_factor" not in scaling):
        return scaling
    scaling = {key: value for key, value in scaling.items() if not key.startswith("mscale")}
    if "attention_factor" in scaling and scaling["factor"] > 1:
        scaling["mscale"] = (scaling["attention_factor"] - 1) / (0.1 * log(scaling["factor"]))
    return scaling
