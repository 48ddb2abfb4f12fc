"""Stages 2 to 5 in one process, for one result of a source or for several."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ckptflow.records.checkpoint import Source
from ckptflow.records.manifest import Manifest, read_manifest
from ckptflow.records.settings import Level, Overrides, Target
from ckptflow.stages.destination import replacement_notes
from ckptflow.stages.load import load
from ckptflow.stages.occupant import Occupant
from ckptflow.stages.provenance import digesting
from ckptflow.stages.publish import publish_over, staging_beside
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save
from ckptflow.stages.verify import verify, warm_up
from ckptflow.system.background import HeadStart
from ckptflow.verification.record import Record


@contextmanager
def _shared_pass(staged: Path) -> Iterator[Path]:
    """The file through which the results share the source's forward pass. The lock on `staged` covers it."""
    path = staged.with_name(f"{staged.name}.source-pass")
    path.unlink(missing_ok=True)  # a killed run's
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def convert_into(
    folders: Mapping[Target, Path],
    source: Source,
    overrides: Overrides,
    *,
    level: Level,
    text: Path | None,
    threads: int,
    progress: Callable[[int, int], object],
    verify_progress: Callable[[int, int], object],
    published: Callable[[Target, Manifest, Record, list[str]], object],
) -> None:
    """`published` hears of each result once it is in its folder, with notes on what it replaced."""
    imports = HeadStart(lambda: warm_up(index))

    def written(done: int, total: int) -> None:
        progress(done, total)
        if level == "full":
            imports.start_if_idle()

    with ExitStack() as stack:
        stack.callback(imports.wait)
        stagings = [stack.enter_context(staging_beside(folder)) for folder in folders.values()]
        cache = stack.enter_context(_shared_pass(stagings[0])) if len(folders) > 1 else None
        digested = stack.enter_context(digesting(source, folders))
        index = load(source, overrides)
        plans = [remap(index, target) for target in folders]  # every refusal comes before the first write
        occupants = [Occupant(folder) for folder in folders.values()]
        for occupant in occupants:
            occupant.check_replaceable(source)
        check = partial(verify, index, text=text, cache=cache, progress=verify_progress)
        for target, plan, staged, occupant in zip(folders, plans, stagings, occupants, strict=True):
            save(index, plan, staged, threads, written, digested=digested)
            record = check(plan, staged, level, threads, await_warm_up=imports.wait)
            manifest = read_manifest(staged)
            notes = replacement_notes(occupant.manifest(), manifest)
            publish_over(occupant, staged, source)
            published(target, manifest, record, notes)
