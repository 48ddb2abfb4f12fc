"""What Meta's code is given of a tokenizer: a tokenizer.model. The other files ride along for the way back."""

from ckptflow.formats.hf.tokenizer import absence, contents_of, copies, every_stop, folder_files, rowless_notes
from ckptflow.plan.index import Index
from ckptflow.tokenizer import Export, Tokenizer, sentencepiece_model, tiktoken_model
from ckptflow.tokenizer.description import MODEL, TEKKEN
from ckptflow.tokenizer.reading import load
from ckptflow.tokenizer.vocabulary import NORMAL, Vocabulary


def export(index: Index) -> Export:
    return export_model(index, "Meta's code", reads_tiktoken=True)


def export_model(index: Index, program: str, reads_tiktoken: bool) -> Export:
    """For any program that reads tokenizer.model alone."""
    tokenizer = index.tokenizer
    contents = contents_of(index)
    vocabulary = contents.vocabulary
    native = tokenizer.kind == "sentencepiece" or (tokenizer.kind == "tiktoken" and reads_tiktoken)
    files = (copies(tokenizer) if native else folder_files(tokenizer, contents)) | every_stop(tokenizer, contents)
    if vocabulary is None:
        return Export(files, notes=[absence(tokenizer)])
    notes = rowless_notes(index, vocabulary)
    alone = model_alone(tokenizer) if MODEL in files else None
    if alone and alone.space_prefix == vocabulary.space_prefix:
        if (extra := tokenizer.size - len(alone.tokens)) > 0:
            notes.append(f"{program} will not know the {extra} added tokens that are not in {MODEL}")
    elif model := sentencepiece_model.write(vocabulary, tokenizer.ids):
        files[MODEL] = model
    elif reads_tiktoken and (model := tiktoken_model.write(vocabulary)):
        files[MODEL] = model
        if vocabulary.tokens[vocabulary.types.count(NORMAL) :] not in map(tiktoken_model.special_tokens, (False, True)):
            notes.append(f"{program} assumes LLaMA 3's {tiktoken_model.SPECIAL_COUNT} special tokens, not this model's")
    else:
        carried = f"{TEKKEN} and its Hugging Face files" if TEKKEN in files else "its Hugging Face files"
        notes.append(f"{program} cannot use this kind of tokenizer; {carried} are only carried along")
    if contents.templates:
        notes.append(f"{program} does not use the chat template; it is only carried along")
    return Export(files, notes=notes)


def model_alone(tokenizer: Tokenizer) -> Vocabulary:
    """The vocabulary of the source's tokenizer.model, without what the other files add."""
    vocabulary = load(Tokenizer(files={MODEL: tokenizer.files[MODEL]})).vocabulary
    assert vocabulary is not None
    return vocabulary
