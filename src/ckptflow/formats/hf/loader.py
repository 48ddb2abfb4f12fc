"""The line of Python that loads a folder in transformers."""

from typing import Any

from ckptflow.bindings.keys import Config
from ckptflow.formats.hf.config import class_name
from ckptflow.plan.index import OTHER_FAMILY
from ckptflow.records.manifest import Manifest

_CAUSAL, _SEQ2SEQ, _BARE = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel"


def loader_of(config: Config, *, is_declared: bool, has_head: bool = True) -> dict[str, Any]:
    """For a model's description. An auto class where one is known to fit, since old configs name renamed classes."""
    name, own_code = class_name(config), config.get("auto_map")
    if isinstance(own_code, dict) and not is_declared:
        classes = sorted(str(key) for key in own_code if str(key).startswith(_BARE) and str(key).isidentifier())
        if classes:
            return {"loader": _CAUSAL if _CAUSAL in classes else classes[-1], "has_own_code": True}
    if config.get("is_encoder_decoder") and (not name or name.endswith("WithLMHeadModel")):
        return {"loader": _SEQ2SEQ}
    if name.endswith(("ForCausalLM", "LMHeadModel")) or (is_declared and not name):
        return {"loader": _CAUSAL if has_head else _BARE}
    return {"loader": name if name.isidentifier() and "For" in name else _BARE}


def usage(location: str, manifest: Manifest) -> str:
    model = manifest.model
    loader = model.get("loader", _BARE if model["family"] == OTHER_FAMILY else _CAUSAL)
    trust = ", trust_remote_code=True" if model.get("has_own_code") else ""
    return f"model = transformers.{loader}.from_pretrained({location!r}{trust})"
