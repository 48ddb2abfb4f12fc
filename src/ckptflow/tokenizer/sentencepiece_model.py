"""SentencePiece's tokenizer.model, a protobuf: LLaMA 1 and 2, Mistral, lit-llama."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from ckptflow.tokenizer.description import TokenIds, merge_ids
from ckptflow.tokenizer.splitting import Step
from ckptflow.tokenizer.text import damaged
from ckptflow.tokenizer.vocabulary import CONTROL, SPACE, USER_DEFINED, Vocabulary


def detect(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == b"\n"  # the tag of the first piece


def _parse(content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(content)


def read(path: Path) -> Vocabulary:
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor

    content = path.read_bytes()
    try:
        model = _parse(content)
        processor = SentencePieceProcessor(model_proto=content)
    except (DecodeError, RuntimeError, ValueError) as error:
        raise damaged(path, "not a whole SentencePiece model") from error
    tokens = [piece.piece for piece in model.pieces]
    # The specs come last, so a file cut between two pieces still parses.
    if not model.HasField("normalizer_spec") or not all(isinstance(token, str) for token in tokens):
        raise damaged(path, "not a whole SentencePiece model")
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    usual = (
        trainer.model_type in (trainer.BPE, trainer.UNIGRAM)
        and normalizer.escape_whitespaces
        and not trainer.treat_whitespace_as_suffix
    )
    return Vocabulary(
        path,
        "pieces",
        tokens,
        types=[piece.type for piece in model.pieces],
        scores=[piece.score for piece in model.pieces],
        ids=merge_ids(TokenIds(processor.bos_id(), (processor.eos_id(),), processor.pad_id())),
        add_bos=processor.bos_id() >= 0,
        unknown=processor.unk_id(),
        space_prefix=normalizer.add_dummy_prefix,
        spaced={piece.piece for piece in model.pieces if piece.type == USER_DEFINED and SPACE in piece.piece},
        unigram=trainer.model_type == trainer.UNIGRAM,
        normalizers=_normalizers(normalizer),
        obstacle=None if usual else "it is a word or character model, or marks spaces in its own way",
    )


def _normalizers(spec: Any) -> list[Step]:
    steps: list[Step] = []
    if spec.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": b64encode(spec.precompiled_charsmap).decode()})
    if spec.remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""})
    return steps


def write(vocabulary: Vocabulary, ids: TokenIds) -> bytes | None:
    """The model of a plain BPE vocabulary of pieces; None for any other."""
    if vocabulary.scheme != "pieces" or vocabulary.obstacle or vocabulary.unknown is None:
        return None
    if vocabulary.unigram or vocabulary.normalizers:
        return None
    model = _parse(b"")
    for token, token_type, score in zip(vocabulary.tokens, vocabulary.types, vocabulary.all_scores(), strict=True):
        model.pieces.add(piece=token.replace(" ", SPACE), type=token_type, score=score)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    trainer.model_type = trainer.BPE
    trainer.vocab_size = len(vocabulary.tokens)
    trainer.byte_fallback = vocabulary.byte_fallback
    trainer.unk_id, trainer.unk_piece = vocabulary.unknown, vocabulary.tokens[vocabulary.unknown]
    controls = {index: token for token, index in vocabulary.of_type(CONTROL).items()}
    for role, index in (("bos", ids.bos), ("eos", ids.eos), ("pad", ids.pad)):
        if index in controls:
            setattr(trainer, f"{role}_id", index)
            setattr(trainer, f"{role}_piece", controls[index])
    normalizer.name = "identity"
    normalizer.add_dummy_prefix = vocabulary.space_prefix
    normalizer.remove_extra_whitespaces = False
    return bytes(model.SerializeToString(deterministic=True))
