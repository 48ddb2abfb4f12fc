"""Says what a folder or file is when no format claims it."""

import re
from collections.abc import Sequence

from ckptflow.errors import InputError, some
from ckptflow.records.checkpoint import Listing

_ORIGINAL = "convert the PyTorch or safetensors model that it was made from"
# A name that marks a layout -> what that is, and what to do.
_FOREIGN = {
    r".*\.onnx": f"an ONNX graph; {_ORIGINAL}",
    r"openvino_model\.xml": f"an OpenVINO model; {_ORIGINAL}",
    r".*\.(mlmodel|mlpackage/.*)": f"a Core ML model; {_ORIGINAL}",
    r".*\.(engine|plan)": f"a TensorRT engine; {_ORIGINAL}",
    r".*\.(h5|keras|tflite|ckpt\.index)|saved_model\.pb": "a TensorFlow or Keras model; save it from PyTorch first",
    r"flax_model.*\.msgpack|.*manifest\.ocdbt": "a Flax or Orbax checkpoint; save it from PyTorch first",
    r".*\.npz": "a NumPy archive, as early MLX and JAX models are; save the model as safetensors first",
    r".*\.nemo": "a NeMo archive; export it to a Hugging Face folder first",
    r"latest_checkpointed_iteration\.txt|.*model_optim_rng\.pt": (
        "a Megatron-LM checkpoint; export it to a Hugging Face folder first"
    ),
    r"model_index\.json": "a diffusers pipeline, which is several models; name the subfolder of one",
    r".*\.llamafile": "a llamafile, which is a program; unzip it and name the GGUF file inside",
    r".*\.(zip|tar|tgz|tar\.\w+|7z)": "an archive; unpack it first",
}
_LAYOUT_OF_CONFIG = {
    "config.json": "model.safetensors or pytorch_model.bin",
    "model_config.yaml": "lit_model.pth",
    "params.json": "consolidated.00.pth or consolidated.safetensors",
}


def _foreign(names: Sequence[str]) -> tuple[str, str] | None:
    return next(((name, what) for mark, what in _FOREIGN.items() for name in names if re.fullmatch(mark, name)), None)


def refuse_foreign_file(listing: Listing, named: str | None) -> None:
    """Only by a suffix that no file of ours has: otherwise content decides."""
    if named and not named.endswith((".zip", ".tar")) and (found := _foreign([named])):  # torch.save writes both
        raise InputError(f"{listing.label}/{named}: this is {found[1]}")


def why_no_weights(listing: Listing, suffixes: Sequence[str]) -> str:
    """The end of the sentence "FOLDER holds no weights"."""
    names = sorted(listing.tree)
    below = sorted({name.rpartition("/")[0] for name in names if name.endswith(tuple(suffixes))} - {""})
    if found := _foreign([name for name in names if "/" not in name or name.endswith("_rng.pt")] if below else names):
        return f" that can be read: {found[0]} marks {found[1]}"
    if below:
        return f" itself; name one of the subfolders that do: {some(below)}"
    return f": no {', '.join(suffixes)} file of a model; name the file or the folder that does"


def why_unclaimed(listing: Listing) -> str:
    for config, weights in _LAYOUT_OF_CONFIG.items():
        if config in listing.names:
            return f"the {config} beside it describes {weights}, not this file; put this model's config there"
    if found := _foreign([name for name in sorted(listing.names) if "model_optim_rng" in name]):
        return f"this is part of {found[1]}"
    return "no config.json, model_config.yaml or params.json lies beside it; put the model's config there"
