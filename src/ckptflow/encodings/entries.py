"""The entries of a container that an encoded tensor takes. Planning needs these, so nothing here imports numpy."""

from ckptflow.containers.writer import Entry

AFFINE_BITS = {"4bit": 4, "6bit": 6, "8bit": 8}  # MLX's
AFFINE_GROUP = 64
FP8 = "fp8"  # compressed-tensors' FP8_DYNAMIC
SCALED = (*AFFINE_BITS, FP8)  # the encodings that keep their scales in entries of their own


def entries_of(name: str, dtype: str, shape: tuple[int, ...], scale_dtype: str) -> list[Entry]:
    """The entry of the values comes first."""
    if dtype == FP8:
        return [Entry(name, "float8_e4m3fn", shape), Entry(f"{name}_scale", scale_dtype, (*shape[:-1], 1))]
    if dtype in AFFINE_BITS:
        module, groups = name.removesuffix(".weight"), (*shape[:-1], shape[-1] // AFFINE_GROUP)
        return [
            Entry(name, "uint32", (*shape[:-1], shape[-1] * AFFINE_BITS[dtype] // 32)),
            Entry(f"{module}.scales", scale_dtype, groups),
            Entry(f"{module}.biases", scale_dtype, groups),
        ]
    return [Entry(name, dtype, shape)]
