"""Quantised sources, decoded in torch as their own libraries decode them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.training.loading import in_memory
from ckptflow.verification.weight import Weight, Weights

Settings = dict[str, Any]
Decoded = Iterator[tuple[str, Weight]]

_CONFIG_KEYS = ("quantization", "quantization_config", "compression_config")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BYTES = torch.arange(256, dtype=torch.uint8)
_E2M1_PAIRS = torch.complex(_E2M1[_BYTES.int() & 15], _E2M1[_BYTES.int() >> 4])  # one item for each byte
_AWQ_OUTPUTS = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # of a word's nibbles
_FOR_ACTIVATIONS = re.compile(r".*(\b[qkv]|\bkv|\binput|\boutput|activation)_(\w+_)?(scale(_ub)?|zero_point)")


def _all(weight: Weight) -> Tensor:
    return torch.cat([weight.raw(rows) for rows in weight.blocks()])


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Each row's integers, lowest bits first, as uint8."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(1)
    stream = _unpacked(data, 1)
    digits = stream[:, : stream.shape[1] // bits * bits].reshape(len(data), -1, bits)
    return (digits << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    """What each byte stands for. Faster than torch's own casts from FP8."""
    return table.index_select(0, codes.contiguous().view(torch.uint8).flatten().int()).view(len(codes), -1)


def _computed(shape: tuple[int, ...], values: Callable[[range], Tensor]) -> Weight:
    return Weight(shape, "float32", values, is_computed=True)


def _stems(entries: Weights, suffix: str) -> list[str]:
    return [name[: -len(suffix)] for name in entries if name.endswith(suffix)]


def _tile(length: int, count: int, stated: list[int]) -> int:
    """The length of each of `count` tiles, of which the last may be short."""
    return next((size for size in stated if size > 0 and -(-length // size) == count), -(-length // count))


def _spread(
    shape: tuple[int, ...], grid: Weight, stated: list[list[int]], groups: Weight | None = None
) -> Callable[[range], Tensor]:
    """One number for each tile, as one for each value."""
    height, width = shape[-2:]

    def values(rows: range) -> Tensor:
        across = grid.shape[-1] if len(grid.shape) == len(shape) else 1
        table = _all(grid).float().reshape(*shape[:-2] or [1], -1, across) if len(grid.shape) != len(shape) else None
        down = grid.shape[-2] if table is None else table.shape[1]
        index, tile_rows = torch.arange(rows.start, rows.stop), _tile(height, down, [tile[0] for tile in stated])
        wanted = index // height * down + index % height // tile_rows
        found = shaping.picked_rows(grid, wanted).float() if table is None else table.flatten(0, 1)[wanted]
        if groups:
            return found[:, _all(groups)[:, 0]]
        return (
            found[:, :, None].expand(-1, -1, _tile(width, across, [tile[1] for tile in stated])).flatten(1)[:, :width]
        )

    return values


def _scaled_bytes(entries: Weights, name: str, stated: list[list[int]]) -> Weight:
    codes, groups = entries.pop(name), entries.pop(f"{name}_g_idx", None)
    grid = entries.pop(f"{name}_scale_inv", None) or entries.pop(f"{name}_scale")
    scales, zeros = _spread(codes.shape, grid, stated, groups), entries.pop(f"{name}_zero_point", None)

    def values(rows: range) -> Tensor:
        found = _looked_up(_BYTES.view(getattr(torch, codes.dtype)).float(), codes.raw(rows))
        return (found - _spread(codes.shape, zeros, stated, groups)(rows) if zeros else found).mul_(scales(rows))

    return _computed(codes.shape, values)


def _fp8(entries: Weights, settings: Settings) -> Decoded:
    block = settings.get("weight_block_size")
    for name in [name for name, weight in entries.items() if weight.dtype.startswith("float8")]:
        yield name, _scaled_bytes(entries, name, [block] if block else [])


def _packed_integers(entries: Weights, name: str, schemes: list[Settings], stated: list[list[int]]) -> Weight:
    words, shape = entries.pop(f"{name}_packed"), tuple(_all(entries.pop(f"{name}_shape"))[:, 0].tolist())
    bits = next(n for scheme in schemes if -(-shape[-1] * (n := scheme.get("num_bits", 8)) // 32) == words.shape[-1])
    grid, groups = entries.pop(f"{name}_scale"), entries.pop(f"{name}_g_idx", None)
    zeros: Callable[[range], Tensor | int] = lambda _: 2 ** (bits - 1)  # noqa: E731
    if packed := entries.pop(f"{name}_zero_point", None):
        unpacked = _computed(grid.shape, lambda rows: _unpacked(_all(packed).T, bits).T[rows.start : rows.stop])
        zeros = _spread(shape, unpacked, stated, groups)
    scales = _spread(shape, grid, stated, groups)
    return _computed(
        shape, lambda rows: (_unpacked(words.raw(rows), bits)[:, : shape[-1]].float() - zeros(rows)) * scales(rows)
    )


def _compressed_tensors(entries: Weights, settings: Settings) -> Decoded:
    schemes = [group["weights"] for group in settings.get("config_groups", {}).values() if group.get("weights")]
    stated = [scheme.get("block_structure") or [1, scheme.get("group_size") or 0] for scheme in schemes]
    for name in _stems(entries, "_scale"):
        if f"{name}_packed" in entries:
            yield name, _packed_integers(entries, name, schemes, stated)
        elif name.endswith(".weight") and name in entries:
            yield name, _scaled_bytes(entries, name, stated)


def _e2m1(codes: Tensor, exponents: Tensor) -> Tensor:
    levels = _looked_up(_E2M1_PAIRS.view(torch.int64), codes).view(torch.float32).view(len(codes), -1, 32)
    return levels.mul_(torch.exp2(exponents.float() - 127)[:, :, None]).flatten(1)


def _gpt_oss_expert(blocks: Weight, exponents: Weight, expert: int) -> Weight:
    """As [in, out], so a run of its rows is a run of blocks from each stored row."""
    _, height, count, _ = blocks.shape
    top, bottom = expert * height, (expert + 1) * height

    def values(rows: range) -> Tensor:
        own = slice(rows.start // 32, -(-rows.stop // 32))
        codes = blocks.raw(range(top * count, bottom * count)).view(height, count, -1)[:, own]
        found = _e2m1(codes, exponents.raw(range(top, bottom))[:, own])
        return found.T.contiguous()[rows.start % 32 :][: len(rows)]

    return _computed((count * 32, height), values)


def _mxfp4(entries: Weights, _: Settings) -> Decoded:
    for name in _stems(entries, "_blocks"):
        blocks, exponents = entries.pop(f"{name}_blocks"), entries.pop(f"{name}_scales")
        yield name, shaping.stacked([_gpt_oss_expert(blocks, exponents, n) for n in range(blocks.shape[0])])


def _gptq_or_awq_weight(entries: Weights, module: str, settings: Settings, is_awq: bool, offset: int) -> Weight:
    words, packed_zeros, scales = (entries.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    order, (count, height) = entries.pop(f"{module}.g_idx", None), scales.shape
    bits = 32 * packed_zeros.shape[1] // height
    width = words.shape[0] if is_awq else words.shape[0] * 32 // bits

    def by_output(packed: Weight, rows: range) -> Tensor:
        stored = packed.raw(range(packed.shape[0]))
        if not is_awq:
            return _unpacked(stored, bits)[:, rows.start : rows.stop]
        nibbles = _unpacked(stored[:, rows.start // 8 : -(-rows.stop // 8)], 4).view(len(stored), -1, 8)
        return torch.stack([nibbles[:, :, place] for place in _AWQ_OUTPUTS.argsort().tolist()], dim=-1).flatten(1)[
            :, rows.start % 8 :
        ][:, : len(rows)]

    def values(rows: range) -> Tensor:
        own = slice(rows.start, rows.stop)
        codes = by_output(words, rows).T if is_awq else _unpacked(words.raw(range(words.shape[0]))[:, own].T, bits)
        size = _tile(width, count, [settings.get("group_size", 128)])
        groups = _all(order)[:, 0] if order else torch.arange(width) // size
        zeros = by_output(packed_zeros, rows).T.float() + offset
        factors, by_input = scales.raw(range(count))[:, own].T.float().contiguous(), groups.long().expand(len(rows), -1)
        return codes.contiguous().float().sub_(zeros.contiguous().gather(1, by_input)).mul_(factors.gather(1, by_input))

    return _computed((height, width), values)


def _gptq_or_awq(entries: Weights, settings: Settings) -> Decoded:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings["quant_method"] == "auto-round":
        layout = (settings.get("packing_format") or "auto_gptq").split("auto_")[-1]
    is_awq = "awq" in (layout, settings["quant_method"].lower())
    for module in _stems(entries, ".qweight"):
        yield (
            f"{module}.weight",
            _gptq_or_awq_weight(entries, module, settings, is_awq, layout == "gptq" and not is_awq),
        )


def _nf4_weight(entries: Weights, name: str) -> Weight:
    state = json.loads(_all(entries.pop(f"{name}.quant_state.bitsandbytes__nf4")).numpy().tobytes())
    packed, levels, absmax = (entries.pop(name + part) for part in ("", ".quant_map", ".absmax"))
    inner_levels, outer = (entries.pop(f"{name}.nested_{part}", None) for part in ("quant_map", "absmax"))
    width, block, per_word = state["shape"][-1], state["blocksize"], 2 * getattr(torch, packed.dtype).itemsize

    def values(rows: range) -> Tensor:
        start, stop = rows.start * width, rows.stop * width
        data = packed.raw(range(start // per_word, -(-stop // per_word))).flatten().view(torch.uint8)
        codes = torch.stack([data >> 4, data & 15], dim=1).flatten()[start % per_word :][: stop - start]
        blocks = range(start // block, -(-stop // block))
        scales = absmax.raw(blocks)[:, 0]
        if inner_levels and outer:
            factors = outer.read()[torch.arange(blocks.start, blocks.stop) // state["nested_blocksize"]]
            scales = inner_levels.read()[scales.int()] * factors + state["nested_offset"]
        spread = scales.repeat_interleave(block)[start % block :][: stop - start]
        return _looked_up(levels.read(), codes[None]).mul_(spread).view(-1, width)

    return _computed(tuple(state["shape"]), values)


def _nf4(entries: Weights, _: Settings) -> Decoded:
    for name in _stems(entries, ".quant_state.bitsandbytes__nf4"):
        yield name, _nf4_weight(entries, name)


def _mlx_weight(entries: Weights, module: str, settings: Settings) -> Weight:
    words, scales = entries.pop(f"{module}.weight"), entries.pop(f"{module}.scales")
    bits, size = settings["bits"], settings["group_size"]
    shape = (*scales.shape[:-1], scales.shape[-1] * size)
    if not (biases := entries.pop(f"{module}.biases", None)):
        return _computed(shape, lambda rows: _e2m1(words.raw(rows), scales.raw(rows)))

    def values(rows: range) -> Tensor:
        codes = _unpacked(words.raw(rows), bits).view(len(rows), -1, size)
        return codes.float().mul_(scales.raw(rows)[:, :, None]).add_(biases.raw(rows)[:, :, None]).flatten(1)

    return _computed(shape, values)


def _mlx(entries: Weights, settings: Settings) -> Decoded:
    for module in _stems(entries, ".scales"):
        own = settings.get(module)
        yield f"{module}.weight", _mlx_weight(entries, module, own if isinstance(own, dict) else settings)


_DECODERS: dict[str, Callable[[Weights, Settings], Decoded]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt"), _fp8),
    **dict.fromkeys(("gptq", "awq", "auto-round"), _gptq_or_awq),
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "bitsandbytes": _nf4,
    "mlx": _mlx,
}


def _with_fused_experts(found: Weights) -> Weights:
    """mlx-lm's stacked experts, as transformers holds them in memory."""
    weights = {name: weight for name, weight in found.items() if ".switch_mlp." not in name}
    for owner in _stems(found, ".switch_mlp.down_proj.weight"):
        gate, up, down = (found[f"{owner}.switch_mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
        weights |= {
            f"{owner}.experts.gate_up_proj": shaping.fused_experts(gate, up),
            f"{owner}.experts.down_proj": down,
        }
    return weights


def _without_settings(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    return kept | {key: _without_settings(kept[key]) for key in ["text_config"] if kept.get(key)}


def _without_added_biases(config: dict[str, Any], weights: Weights, decoded: Weights) -> Weights:
    """Packed layers may have a bias of zeros that the plain model lacks."""
    names = [name for key in decoded if (name := key.removesuffix("weight") + "bias") in weights]
    if empty := {name: weights[name] for name in names if not weights[name].read().any()}:
        with suppress(MismatchError):  # transformers does not have the model, so nothing is known to be added
            added = in_memory(config, empty)[1]
            return {name: weight for name, weight in weights.items() if name not in added}
    return weights


def dequantised(config: dict[str, Any], stored: Weights, keeps_layout: bool) -> tuple[dict[str, Any], Weights]:
    places = (config, config.get("text_config") or {})
    if not (settings := next((place[key] for place in places for key in _CONFIG_KEYS if place.get(key)), None)):
        return config, stored
    method = settings.get("quant_method", "mlx" if "bits" in settings else "bitsandbytes").lower()
    entries = dict(stored)
    decoded = dict(_DECODERS[method](entries, settings))
    if config.get("model_type") == "gpt2" and _DECODERS[method] in (_gptq_or_awq, _nf4):  # made of linear layers
        decoded |= {name: shaping.transposed(weight) for name, weight in decoded.items() if ".c_" in name}
    weights = {name: weight for name, weight in entries.items() if not _FOR_ACTIVATIONS.fullmatch(name)} | decoded
    if _DECODERS[method] is _gptq_or_awq:
        weights = _without_added_biases(config, weights, decoded)
    if method == "mlx" and not keeps_layout:
        weights = _with_fused_experts(weights)
    return _without_settings(config), weights
