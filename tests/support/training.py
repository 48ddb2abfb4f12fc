"""What training leaves behind, made by PEFT or kept from the libraries that are too heavy to install."""

import shutil
import warnings

import peft
import torch
import transformers
from support.models import ROOT, load_hf

FIXTURES = ROOT / "tests/values/fixtures"
TOKENS = torch.arange(3, 40, 3)[None]
_SIZES = {
    "vocab_size": 53,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}
_SETTINGS = {
    "gpt2": {"n_positions": 48},
    "gpt_neox": {},
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS,
    "gpt_oss": _EXPERTS | {"intermediate_size": 32},  # square, as in the real model
}


def randomise(parameters, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in parameters:
        parameter.data.normal_(parameter.ndim == 1 and "bias" not in name, 0.2, generator=generator)


def save_base(folder, model_type="llama", dtype=torch.float32, **settings):
    settings = _SIZES | _SETTINGS.get(model_type, _GROUPED) | settings
    if model_type == "gpt2":
        del settings["intermediate_size"]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomise(model.named_parameters(), 0)
    model.to(dtype).save_pretrained(folder)
    return folder


def save_adapter(base, folder, vocab=None, model=None, **settings):
    """Returns the logits of PEFT's own unmerged model. Everything that it trains is random."""
    model = model or load_hf(base)
    model.set_experts_implementation("eager")
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]} | settings)
        model = peft.get_peft_model(model, config).eval()
        randomise(((name, p) for name, p in model.named_parameters() if p.requires_grad), 1)
        model.save_pretrained(folder)
    with torch.no_grad():
        return model(TOKENS).logits[0]


def logits_of(folder):
    model = load_hf(folder)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        return model(TOKENS).logits[0]


def assert_same_logits(folder, expected):
    torch.testing.assert_close(logits_of(folder), expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


def copy_of(fixture, tmp_path):
    return shutil.copytree(FIXTURES / fixture, tmp_path / "source")
