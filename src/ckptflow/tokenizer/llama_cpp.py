"""What llama.cpp decides from the text of a token or the name of a model, whatever the file's keys say."""

from collections.abc import Mapping

_STOP_TEXTS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
    "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>",
)  # fmt: skip
# Every key whose token ends generation, with the texts that stand in for it when it is absent.
STOP_KEYS: dict[str, tuple[str, ...]] = {
    "eos_token_id": (),
    "eot_token_id": (),
    "eom_token_id": (),
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>",),
}
# Special tokens that its chat parsers must see in the output, so that a GGUF does not type them as control tokens.
SHOWN = frozenset(
    {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}  # gpt-oss
    | {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
PHI3_NAMES = ("phi-3", "phi3")


def stops(ids: Mapping[str, int], keys: Mapping[str, int]) -> list[int]:
    """The ids that end generation, given the id of each token and those of `STOP_KEYS` that a file has."""
    keyed = [keys.get(key, next((ids[t] for t in texts if t in ids), None)) for key, texts in STOP_KEYS.items()]
    by_text = sorted(ids[text] for text in _STOP_TEXTS if text in ids)
    spared = set()
    if ("<|call|>" in ids or "<|calls|>" in ids) and ("<|return|>" in ids or "<|flush|>" in ids):
        spared.add(ids.get("<|end|>"))
    if "<|tool_response>" in ids:
        spared.add(ids.get("</s>"))
    return [index for index in dict.fromkeys(keyed + by_text) if index is not None and index not in spared]


def strips_after_added_tokens(model_name: object) -> bool:
    """Whether it drops the white space after every added token but `NEVER_STRIPPING`, as Phi-3 does."""
    return any(name in str(model_name).lower() for name in PHI3_NAMES)
