"""A config, as people write it, to the matrix of results."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptflow.errors import CkptflowError, InputError, RefusalError, some, unknown
from ckptflow.hub import check_repo_name
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Target
from ckptflow.sources import Address, parse_address
from ckptflow.stages import options
from ckptflow.workflow import training_runs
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


def _targets(entry: dict[str, Any], name: str) -> set[Target]:
    dtypes = _listed(entry.get("dtypes")) or ["native"]
    to = entry["to"] if isinstance(entry["to"], dict) else dict.fromkeys(_listed(entry["to"]))
    if entry.get("dtypes") and all(to.values()):
        raise InputError("`dtypes` would be ignored, since `to` gives every format its own; remove one of them")
    settings: dict[str, Any] = {"imatrix": entry.get("imatrix"), "name": name, "card": entry.get("card")}
    try:
        targets = {
            options.parse_target(format, dtype, entry.get("max_shard_size"), **settings)
            for format, own in to.items()
            for dtype in _listed(own) or dtypes
        }
    except RefusalError as error:
        raise InputError(f"{error}. Give each format its own dtypes: `to: {{hf: [bfloat16], gguf: [q8_0]}}`") from error
    if not targets:
        raise InputError("`to` names no format")
    return targets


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


def _sizes(entry: dict[str, Any]) -> list[str]:
    sizes = list(dict.fromkeys(_listed(entry.get("sizes"))))
    if not sizes and (templated := [key for key, value in entry.items() if "{size}" in str(value)]):
        raise InputError(f"`{templated[0]}` has {{size}}, but there is no `sizes` to fill it")
    if len(sizes) > 1 and "{size}" not in f"{entry['source']} {entry.get('revision')}":
        raise InputError("`sizes` lists several, but `source` has no {size}, so all would be the same model")
    if len(sizes) > 1 and entry.get("sha256"):
        raise InputError("one `sha256` cannot be right for several `sizes`; give each size its own entry")
    return sizes


def _with_size(value: Any, size: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_size(item, size) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_size(item, size) for item in value]
    return value.replace("{size}", size) if isinstance(value, str) else value


def _name(*parts: str) -> str:
    name = "-".join(filter(None, parts))
    if not re.fullmatch(MODEL_NAME, name) or name.lower() == "report.html":
        raise InputError(f"{name!r} cannot name a folder inside results/; use letters, digits, `_`, `.`, `+` and `-`")
    return name


def _model(name: str, entry: dict[str, Any], run: str | None, is_default: bool) -> Model:
    tokenizer, base = (_address(entry[key], is_default) if entry.get(key) else None for key in ("tokenizer", "base"))
    return Model(
        name,
        _address(entry["source"], is_default, entry.get("revision"), entry.get("sha256")),
        tokenizer,
        base,
        options.parse_overrides(entry.get("overrides") or {}),
        str(options.parse_path(entry["text"])) if entry.get("text") else None,
        options.parse_card(entry.get("card") or {}),
        run,
    )


def _results(name: str, entry: dict[str, Any], fields: dict[str, str]) -> Iterator[Result]:
    for target in _targets(entry, name):
        own_fields = fields | {"format": target.format, "dtype": target.dtype}
        repo = _repo(entry["upload"], own_fields) if entry.get("upload") else None
        yield Result(name, target, repo, entry.get("private") is not False)


def _expand(
    name: str, template: dict[str, Any], runs: dict[str, str], is_default: bool
) -> Iterator[tuple[Model, Iterator[Result]]]:
    """One model for each size, or for each checkpoint of each size. Adds the entry's training runs to `runs`."""
    for size in _sizes(template) or [""]:
        entry, run = _with_size(template, size), None
        checkpoints: Iterable[tuple[str, str]] = [("", entry["source"])]
        if training_runs.is_glob(entry["source"]):
            runs[run := _name(name, size)] = entry["source"]
            checkpoints = training_runs.checkpoints(entry["source"])
            _targets(entry, run)  # a mistake should show before the first checkpoint does
        for checkpoint, source in checkpoints:
            full_name, fields = _name(name, size, checkpoint), {"model": _name(name, checkpoint), "size": size}
            yield _model(full_name, entry | {"source": source}, run, is_default), _results(full_name, entry, fields)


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
                "put {model}, {size}, {format} or {dtype} in `upload`"
            )
        if len({result.private for result in shared}) > 1:
            raise InputError(f"{keys} share {shared[0].repo}, but disagree on `private`")
    return {str(shared[0].repo): shared for shared in sharers.values()}


def _matrix(config: dict[str, Any], is_default: bool) -> Matrix:
    check_schema(config)
    models: dict[str, Model] = {}
    results: dict[str, Result] = {}
    runs: dict[str, str] = {}
    taken = set()
    for name, entry in config["models"].items():
        with _at(f"models.{name}"):
            for model, its_results in _expand(name, entry, runs, is_default):
                if model.name.casefold() in taken:  # some file systems ignore case
                    raise InputError(f"duplicate model name {model.name!r}; rename one")
                taken.add(model.name.casefold())
                models[model.name] = model
                results |= {result.key: result for result in its_results}
    results = dict(sorted(results.items()))
    level = options.parse_level(config.get("verify") or "full")
    return Matrix(dict(sorted(models.items())), results, _repos(results), dict(sorted(runs.items())), level)


def read_matrix(config: Mapping[str, Any], files: Sequence[Path]) -> Matrix:
    """`config` is what Snakemake made of `files`. Without models of its own, it gets those of the default config."""
    is_default = "models" not in config
    if is_default:
        config, files = read_mapping(DEFAULT_CONFIG) | dict(config), [*files, DEFAULT_CONFIG]
    typed = as_spelt(config, files)
    with _at(files[0] if files else "config"):
        return _matrix(typed, is_default)
