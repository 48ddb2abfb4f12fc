"""MLX folders, as mlx-lm reads them."""

import shlex

from msgspec.structs import replace

from ckptflow.containers.dtypes import FLOATS
from ckptflow.encodings.entries import AFFINE_BITS
from ckptflow.formats.base import Format
from ckptflow.formats.mlx.model_files import MODEL_FILES
from ckptflow.formats.mlx.reading import claim, read
from ckptflow.formats.mlx.tokenizer import export
from ckptflow.formats.mlx.writing import write
from ckptflow.formats.stating import obstacles_to
from ckptflow.records.manifest import Manifest
from ckptflow.spec import Spec


def obstacles(spec: Spec) -> list[str]:
    if not (model_file := MODEL_FILES.get(spec.architecture)):
        return [f"model_type is {spec.architecture!r}, which ckptflow has not checked against mlx-lm"]
    architecture = model_file.architecture
    return obstacles_to(replace(spec, architecture=architecture.name), model_file.binding, architecture.start)


def usage(location: str, manifest: Manifest) -> str:
    return shlex.join(["mlx_lm.generate", "--model", location, "--prompt", "What is the capital of France?"])


FORMAT = Format(
    "mlx", tuple(MODEL_FILES), claim, read, obstacles, write, export, usage, (*FLOATS, *AFFINE_BITS), sharded=True
)
