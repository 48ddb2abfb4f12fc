"""Our own merging, and our shortcuts around the libraries, against those libraries on drawn inputs."""

from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from support.tokenizers import EOS, write_byte_bpe, write_sentencepiece

from ckptflow.tokenizer import Tokenizer
from ckptflow.tokenizer.splitting import _SPELLINGS, RULES
from ckptflow.tokenizer.vocabulary import NORMAL, Vocabulary
from ckptflow.verification.tokenizer import folder, gguf

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)
TEXTS = st.lists(st.sampled_from([*"aeinst AZ09'/.\r\n\té日", "'LL", "   ", EOS]), max_size=30).map("".join)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    write_byte_bpe(root, 600, "llama-bpe")
    write_sentencepiece(root, vocab_size=600)
    return root


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=25))
def test_unmerged_tokens_are_those_that_the_library_does_not_reach(picks):
    tokens, merges = ["a", "b"], []
    for first, second in picks:
        left, right = tokens[first % len(tokens)], tokens[second % len(tokens)]
        if (left, right) not in merges and len(left + right) < 12:
            merges.append((left, right))
            tokens = list(dict.fromkeys([*tokens, left + right]))
    model = tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, merges)
    expected = [parts for token in tokens if len(parts := [part.value for part in model.tokenize(token)]) > 1]
    vocabulary = Vocabulary(Path(), "bytes", tokens, [NORMAL] * len(tokens), [" ".join(merge) for merge in merges])
    assert list(vocabulary.unmerged(tokens)) == expected


def test_a_part_of_the_vocabulary_gives_the_ids_of_the_whole(files):
    whole = tokenizers.Tokenizer.from_file(str(files / "tokenizer.json"))
    reading = folder.read(Tokenizer(files={"tokenizer.json": str(files / "tokenizer.json")}))

    @SEEDED
    @given(TEXTS)
    def check(text):
        assert reading.encode([text]) == [whole.encode(text, add_special_tokens=False).ids]

    check()


def test_joining_by_score_is_sentencepieces(files):
    processor = SentencePieceProcessor(model_file=str(files / "tokenizer.model"))
    ids = {processor.id_to_piece(index): index for index in range(len(processor))}
    scores = [processor.get_score(index) for index in ids.values()]

    @SEEDED
    @given(TEXTS.filter(bool))
    def check(text):
        assert gguf._join_by_score(f" {text}".replace(" ", "▁"), ids, scores) == processor.encode(text)

    check()


def splitter(pattern):
    return tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated").pre_tokenize_str


def test_each_accepted_spelling_of_a_pattern_splits_alike():
    patterns = {pattern for rule in RULES.values() for pattern in rule.patterns}
    pairs = [
        (splitter(pattern), splitter(pattern.replace(usual, other)))
        for other, usual in _SPELLINGS.items()
        for pattern in sorted(patterns)
        if usual in pattern
    ]

    @SEEDED
    @given(TEXTS)
    def check(text):
        assert [first(text) for first, _ in pairs] == [second(text) for _, second in pairs]

    check()
