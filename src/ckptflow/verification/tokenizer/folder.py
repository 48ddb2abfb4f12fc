"""The tokenizer in a folder: its vocabulary's file, plus the tokens and explicit flags of tokenizer_config.json."""

from base64 import b64decode
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.records.documents import as_type, read_mapping
from ckptflow.tokenizer import Tokenizer, spaces
from ckptflow.tokenizer import description as names
from ckptflow.tokenizer.side_files import ROLES, TRUE_BOS
from ckptflow.tokenizer.splitting import LLAMA3_PATTERN, NFC, RULES, TEKKEN_PATTERN, byte_level
from ckptflow.tokenizer.tekken import FIRST_SPECIALS
from ckptflow.tokenizer.text import damaged, plain, read_json, read_text
from ckptflow.tokenizer.tiktoken_model import STOPS, special_tokens
from ckptflow.tokenizer.tokenizer_json import CLASS_RULES, END_OF_TEXT
from ckptflow.tokenizer.vocabulary import SPACE, spell
from ckptflow.verification.tokenizer.library import Definition, build, refusals_of_library
from ckptflow.verification.tokenizer.reading import Added, Reading, between_added, packed

Files = Mapping[str, str]


def document(files: Files, name: str) -> dict[str, Any]:
    return read_mapping(Path(files[name])) if name in files else {}


class Settings:
    """What the small files say, merged as transformers merges them."""

    def __init__(self, files: Files) -> None:
        config = document(files, names.CONFIG)
        self.listed = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
        if not self.listed:
            config |= {key: value for key, value in document(files, names.SPECIAL_TOKENS).items() if value}
            self.listed = {int(index): {"content": t} for t, index in document(files, names.ADDED_TOKENS).items()}
        self.config = config | ({"bos_token": config[TRUE_BOS]} if TRUE_BOS in config else {})
        self.roles = {role: text_of(token) for role in ROLES if (token := self.config.get(f"{role}_token"))}

    def flag(self, name: str) -> bool | None:
        return None if self.config.get(name) is None else as_type(self.config[name], bool, name)

    def tokens(self) -> Iterator[dict[str, Any]]:
        """Every token that the files list or name, in the form of tokenizer.json's."""
        yield from (token | {"id": index} for index, token in sorted(self.listed.items()))
        extra = [self.config.get(f"{kind}_special_tokens") or [] for kind in ("additional", "extra")]
        named = [token for group in extra for token in (group.values() if isinstance(group, dict) else group)]
        yield from ({"content": text, "special": True} for text in map(text_of, [*self.roles.values(), *named]) if text)


def text_of(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def read(tokenizer: Tokenizer, *, as_transformers: bool = False) -> Reading | None:
    """Beside a tokenizer.json, transformers itself ignores `add_bos_token` and `add_eos_token`."""
    files, settings = tokenizer.files, Settings(tokenizer.files)
    if (reading := read_vocabulary(files, settings, tokenizer.scaled_rope)) is None:
        return None
    built_in = reading.roles
    named = {role: reading.added[text].id for role, text in settings.roles.items() if text in reading.added}
    reading.roles = {role: index for role, index in built_in.items() if role == "bos"} | named
    frame = {"bos": reading.before[:1], "eos": reading.after[:1]}
    for role, ids in frame.items():
        index = next(iter(ids if names.JSON in files else ()), (built_in | reading.roles).get(role))
        wanted = None if as_transformers and names.JSON in files else settings.flag(f"add_{role}_token")
        frame[role] = (index,) if index is not None and (bool(ids) if wanted is None else wanted) else ()
    reading.before = reading.before if len(reading.before) > 1 else frame["bos"]
    reading.after = reading.after if len(reading.after) > 1 else frame["eos"]
    reading.templates = templates(tokenizer)
    return reading


def templates(tokenizer: Tokenizer) -> dict[str, str]:
    files = tokenizer.files
    paths = {"default": files[names.TEMPLATE]} if names.TEMPLATE in files else {}
    paths |= {match[1]: path for name, path in files.items() if (match := names.NAMED_TEMPLATE.fullmatch(name))}
    if paths:
        return {name: read_text(Path(path)) for name, path in paths.items()}
    for path in filter(None, (files.get(names.CONFIG), files.get(names.PROCESSOR_TEMPLATE), tokenizer.processor)):
        if stated := read_mapping(Path(path)).get("chat_template"):
            named = {entry["name"]: entry["template"] for entry in stated} if isinstance(stated, list) else stated
            return {"default": named} if isinstance(named, str) else dict(named)
    return {}


def read_vocabulary(files: Files, settings: Settings, scaled_rope: bool) -> Reading | None:
    if names.JSON in files:
        return _tokenizer_json(Path(files[names.JSON]), settings)
    content = Path(files[names.MODEL]).read_bytes() if names.MODEL in files else None
    if content and content.startswith(b"\n"):  # a protobuf
        return _sentencepiece(files[names.MODEL], content, settings)
    has_pair = names.VOCAB in files and names.MERGES in files
    if settings.config.get("auto_map") and not has_pair:  # its own code gives the files their meaning
        return None
    if content is not None:
        return _tiktoken(content, settings, scaled_rope)
    if names.TEKKEN in files:
        return _tekken(Path(files[names.TEKKEN]), settings)
    return _vocab_and_merges(files, settings) if has_pair else None


def _added(ids: dict[str, int], tokens: list[dict[str, Any]], keeps_ids: bool = False) -> dict[str, Added]:
    """The library numbers new tokens itself, in their order, whatever ids the files state."""
    added: dict[str, Added] = {}
    size = max(ids.values(), default=-1) + 1
    for token in tokens:
        text = token["content"]
        index = added[text].id if text in added else ids.get(text, token.get("id", size) if keeps_ids else size)
        size = max(size, index + 1)
        earlier = added.get(text, Added(index))
        added[text] = Added(index, *(bool(token.get(key) or getattr(earlier, key)) for key in Added._fields[1:]))
    return added


def _flat(step: Any) -> list[dict[str, Any]]:
    return [inner for part in step["pretokenizers"] for inner in _flat(part)] if "pretokenizers" in step else [step]


def _tokenizer_json(path: Path, settings: Settings) -> Reading:
    raw = read_json(path, dict[str, msgspec.Raw])
    with refusals_of_library(path):
        parts = msgspec.json.decode(raw.pop("model"), type=dict[str, msgspec.Raw])
        sections = {key: msgspec.json.decode(value) for key, value in raw.items()}
        model = {key: msgspec.json.decode(value) for key, value in parts.items() if key != "merges"}
        pairs = msgspec.json.decode(parts.get("merges", b"null"), type=list[msgspec.Raw] | None)
        merges = None
        if pairs is None or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            model |= {} if pairs is None else {"merges": [msgspec.json.decode(pair) for pair in pairs]}
            ids = build({"model": model}).get_vocab()
        else:
            ids = model.pop("vocab")
            merges = packed(
                pair if isinstance(pair, str) else " ".join(pair) for pair in map(msgspec.json.decode, pairs)
            )
        del raw, parts, pairs
        added = _added(ids, [*sections.pop("added_tokens", []), *settings.tokens()])
        is_byte_level = _follow_flags(sections, settings)
    return Definition(path, sections | {"model": model}, ids, merges, added).reading(is_byte_level)


def _follow_flags(sections: dict[str, Any], settings: Settings) -> bool:
    """Change the sections as the config asks. Returns whether the tokenizer is byte-level."""
    pipeline = build(sections | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
    steps, prefix = _flat(sections.get("pre_tokenizer") or {}), settings.flag("add_prefix_space")
    byte_levels = [step for step in steps if step.get("type") == "ByteLevel"]
    if byte_levels and steps[0]["type"] == "Split" and settings.flag("fix_mistral_regex"):
        steps[0]["pattern"] = {"Regex": TEKKEN_PATTERN}
    for step in byte_levels if prefix is not None else ():
        step["add_prefix_space"] = prefix
    if prefix is not None and not byte_levels:
        marked = pipeline.normalizer.normalize_str("a b") if pipeline.normalizer else "a b"
        if pipeline.pre_tokenizer:
            marked = "".join(word for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(marked))
        if SPACE in marked and marked.startswith(SPACE) != prefix:
            sections |= spaces.pipeline(prefix)
    return bool(byte_levels)


def _vocab_and_merges(files: Files, settings: Settings) -> Reading:
    ids = read_json(Path(files[names.VOCAB]), dict[str, int])
    lines = read_text(Path(files[names.MERGES])).split("\n")
    merges = packed(line for line in lines if line and not line.startswith("#version"))
    default = [{"content": END_OF_TEXT, "special": True}] if END_OF_TEXT in ids else []
    name = CLASS_RULES.get(str(settings.config.get("tokenizer_class") or "GPT2Tokenizer").removesuffix("Fast"))
    rule = RULES[name or "gpt-2"]
    sections = {
        "normalizer": NFC if rule.nfc else None,
        "pre_tokenizer": rule.pre_tokenizer(bool(settings.flag("add_prefix_space"))),
        "decoder": byte_level(use_regex=True),
        "model": {"type": "BPE"},
    }
    reading = Definition(
        files[names.VOCAB], sections, ids, merges, _added(ids, [*default, *settings.tokens()])
    ).reading(True)
    if name is None:
        reading.encode = reading.split = None
    return reading


def _with_added(tokens: list[str], added: dict[str, Added]) -> list[str | None]:
    size = max((token.id + 1 for token in added.values()), default=0)
    texts: list[str | None] = [*tokens, *[None] * (size - len(tokens))]
    for text, token in added.items():
        texts[token.id] = text
    return texts


def _built_in_and_listed(tokens: list[str], built_in: list[dict[str, Any]], settings: Settings) -> dict[str, Added]:
    """Here the side files may give a new name to a built-in added token, but not to an ordinary one."""
    ids = {token: index for index, token in enumerate(tokens)}
    renamable = {token["content"] for token in built_in}
    ordinary = {index for index in settings.listed if index < len(tokens) and tokens[index] not in renamable}
    listed = [token for token in settings.tokens() if token["content"] in ids or token.get("id") not in ordinary]
    added = _added(ids, [*built_in, *listed], keeps_ids=True)
    latest = {token.id: text for text, token in added.items()}
    return {text: added[text] for text in latest.values()}


def _sentencepiece(path: str, content: bytes, settings: Settings) -> Reading:
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(content)
        if (prefix := settings.flag("add_prefix_space")) is not None:
            model.normalizer_spec.add_dummy_prefix = prefix
        processor = SentencePieceProcessor(model_proto=model.SerializeToString())
    except (DecodeError, RuntimeError, ValueError) as error:
        raise damaged(path, "not a whole SentencePiece model") from error
    kinds, pieces = ModelProto.SentencePiece, [piece.piece for piece in model.pieces]
    whole = [piece for piece in model.pieces if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)]
    built_in = [{"content": piece.piece, "special": piece.type != kinds.USER_DEFINED} for piece in whole]
    added = _built_in_and_listed(pieces, built_in, settings)
    # The library matches its user-defined pieces itself, and takes every other added token for plain text.
    own = {piece.piece for piece in whole if piece.type == kinds.USER_DEFINED}
    encode = between_added(
        {text: token for text, token in added.items() if token.special or text not in own}, processor.encode
    )
    roles = {role: index for role in ("bos", "eos") if (index := getattr(processor, f"{role}_id")()) >= 0}
    return Reading(
        _with_added(pieces, added),
        added,
        False,
        encode,
        lambda ids: str(processor.decode([index for index in ids if index < len(pieces)])),
        scores=[piece.score for piece in model.pieces],
        before=(roles["bos"],) if "bos" in roles else (),
        roles=roles,
        stops=(roles["eos"],) if "eos" in roles else (),
    )


def _ranked(pattern: str, entries: list[bytes | str], settings: Settings, bos: str, stops: tuple[str, ...]) -> Reading:
    """A vocabulary of tiktoken's. Its entries are in the order of their ids, the special tokens as text."""
    from tiktoken import Encoding

    ranks = {entry: index for index, entry in enumerate(entries) if isinstance(entry, bytes)}
    encoding = Encoding("ranks", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    tokens = [entry if isinstance(entry, str) else spell(entry) for entry in entries]
    added = _built_in_and_listed(
        tokens, [{"content": e, "special": True} for e in entries if isinstance(e, str)], settings
    )
    ordinary = set(ranks.values())
    before = (entries.index(bos),) if bos in entries else ()
    return Reading(
        _with_added(tokens, added),
        added,
        True,
        between_added(added, encoding.encode_ordinary),
        lambda ids: encoding.decode([index for index in ids if index in ordinary]),
        before=before,
        roles=dict(zip(["bos"], before, strict=False)),
        stops=tuple(entries.index(stop) for stop in stops if stop in entries),
    )


def _tiktoken(content: bytes, settings: Settings, scaled_rope: bool) -> Reading:
    lines = sorted((int(rank), token) for token, rank in map(bytes.split, filter(None, plain(content).splitlines())))
    specials = special_tokens(scaled_rope)
    return _ranked(LLAMA3_PATTERN, [*(b64decode(token) for _, token in lines), *specials], settings, specials[0], STOPS)


def _tekken(path: Path, settings: Settings) -> Reading:
    file = read_json(path, dict[str, Any])
    config, listed = file["config"], file.get("special_tokens")
    named = {token["rank"]: token["token_str"] for token in listed} if listed else dict(enumerate(FIRST_SPECIALS))
    specials = [named.get(index, f"<SPECIAL_{index}>") for index in range(config["default_num_special_tokens"])]
    entries = [*specials, *(b64decode(token["token_bytes"]) for token in file["vocab"])]
    return _ranked(config["pattern"], entries[: config["default_vocab_size"]], settings, "<s>", ("</s>",))
