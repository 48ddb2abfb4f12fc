"""A config, as people write it, to the matrix of results."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptflow.errors import CkptflowError, InputError, RefusalError, some, unknown
from ckptflow.hub import check_repo_name
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Target
from ckptflow.sources import Address, parse_address
from ckptflow.stages import options
from ckptflow.workflow.home import HOME
from ckptflow.workflow.matrix import Matrix, Model, Result
from ckptflow.workflow.schema import check_schema
from ckptflow.workflow.spelling import as_spelt

DEFAULT_CONFIG = HOME / "config/config.yaml"
MODEL_NAME = r"\w[\w.+-]{0,127}"


@contextmanager
def _at(place: object) -> Iterator[None]:
    try:
        yield
    except CkptflowError as error:
        raise type(error)(f"{place}: {error}") from error


def _listed(value: Any) -> list[str]:
    """A single value, or several with commas, where a list is usual."""
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else list(value or [])


def _targets(entry: dict[str, Any]) -> set[Target]:
    dtypes = _listed(entry.get("dtypes")) or ["native"]
    to = entry["to"] if isinstance(entry["to"], dict) else dict.fromkeys(_listed(entry["to"]))
    if entry.get("dtypes") and all(to.values()):
        raise InputError("`dtypes` would be ignored, since `to` gives every format its own; remove one of them")
    try:
        return {
            options.parse_target(format, dtype, entry.get("max_shard_size"))
            for format, own in to.items()
            for dtype in _listed(own) or dtypes
        }
    except RefusalError as error:
        raise InputError(f"{error}. Give each format its own dtypes: `to: {{hf: [bfloat16], gguf: [q8_0]}}`") from error


def _repo(template: str, fields: dict[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[1] not in fields:
            raise unknown("placeholder in `upload`", match[1], fields)
        return fields[match[1]]

    repo = re.sub(r"\{(.*?)\}", fill, template)
    check_repo_name(repo)
    return repo


def _address(text: str, is_default: bool, revision: str | None = None, sha256: str | None = None) -> Address:
    if is_default and not Path(text).exists() and (HOME / text).exists():
        text = str(HOME / text)  # the examples lie beside the Snakefile, whatever --directory says
    return parse_address(text, revision, sha256)


def _expand(name: str, entry: dict[str, Any], is_default: bool) -> Iterator[tuple[Model, list[Result]]]:
    sizes = list(dict.fromkeys(_listed(entry.get("sizes"))))
    if not sizes and (templated := [key for key, value in entry.items() if "{size}" in str(value)]):
        raise InputError(f"`{templated[0]}` has {{size}}, but there is no `sizes` to fill it")
    if len(sizes) > 1 and "{size}" not in f"{entry['source']} {entry.get('revision')}":
        raise InputError("`sizes` lists several, but `source` has no {size}, so all would be the same model")
    if len(sizes) > 1 and entry.get("sha256"):
        raise InputError("one `sha256` cannot be right for several `sizes`; give each size its own entry")
    targets, overrides = _targets(entry), options.parse_overrides(entry.get("overrides") or {})
    for size in sizes or [""]:
        full_name = f"{name}-{size}" if size else name
        if not re.fullmatch(MODEL_NAME, full_name) or full_name.lower() == "report.html":
            raise InputError(
                f"{full_name!r} cannot name a folder inside results/; use letters, digits, `_`, `.`, `+` and `-`"
            )
        text = {key: value.replace("{size}", size) for key, value in entry.items() if isinstance(value, str)}
        source = _address(text["source"], is_default, text.get("revision"), text.get("sha256"))
        tokenizer = _address(text["tokenizer"], is_default) if text.get("tokenizer") else None
        results = []
        for target in targets:
            fields = {"model": name, "size": size, "format": target.format, "dtype": target.dtype}
            repo = _repo(entry["upload"], fields) if entry.get("upload") else None
            results.append(Result(full_name, target, repo, entry.get("private") is not False))
        yield Model(full_name, source, tokenizer, overrides), results


def _repos(results: Mapping[str, Result]) -> dict[str, list[Result]]:
    sharers = defaultdict(list)
    for result in results.values():
        if result.repo:
            sharers[result.repo.lower()].append(result)  # the Hub ignores case
    for shared in sharers.values():
        keys = some(result.key for result in shared)
        if len(shared) > 1 and any(result.target.format != "gguf" for result in shared):
            raise InputError(
                f"{keys} would overwrite each other in {shared[0].repo}; "
                "put {size}, {format} or {dtype} in `upload`"
            )
        if len({result.private for result in shared}) > 1:
            raise InputError(f"{keys} share {shared[0].repo}, but disagree on `private`")
    return {str(shared[0].repo): shared for shared in sharers.values()}


def _matrix(config: dict[str, Any], is_default: bool) -> Matrix:
    check_schema(config)
    models: dict[str, Model] = {}
    results: dict[str, Result] = {}
    taken = set()
    for name, entry in config["models"].items():
        with _at(f"models.{name}"):
            for model, its_results in _expand(name, entry, is_default):
                if model.name.casefold() in taken:  # some file systems ignore case
                    raise InputError(f"duplicate model name {model.name!r}; rename one")
                taken.add(model.name.casefold())
                models[model.name] = model
                results |= {result.key: result for result in its_results}
    results = dict(sorted(results.items()))
    level = options.parse_level(config.get("verify") or "full")
    return Matrix(dict(sorted(models.items())), results, _repos(results), level)


def read_matrix(config: Mapping[str, Any], files: Sequence[Path]) -> Matrix:
    """`config` is what Snakemake made of `files`. Without models of its own, it gets those of the default config."""
    is_default = "models" not in config
    if is_default:
        config, files = read_mapping(DEFAULT_CONFIG) | dict(config), [*files, DEFAULT_CONFIG]
    typed = as_spelt(config, files)
    with _at(files[0] if files else "config"):
        return _matrix(typed, is_default)
