"""The stages as jobs: each runs its stage, unless what is published is right already, and leaves a record.

Only `publish_result` replaces anything under results/.
"""

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ckptflow.errors import InputError, ResourceError
from ckptflow.records.checkpoint import Source
from ckptflow.records.documents import read_record, to_json, write_record
from ckptflow.records.manifest import MANIFEST, Manifest, is_unedited, sealed, tool_versions
from ckptflow.records.settings import Level
from ckptflow.stages.publish import check_replaceable, discard, publish, share_a_mount
from ckptflow.system.folders import remove_tree
from ckptflow.system.locks import exclusive
from ckptflow.system.machine import usage_so_far
from ckptflow.workflow import state
from ckptflow.workflow.paths import BUILDS, DIGESTS, FORCED, BuildPaths, ResultPaths, SourcePaths
from ckptflow.workflow.scripting import log_progress
from ckptflow.workflow.state import Published, Saved, Snapshot, Verified, Written

if TYPE_CHECKING:
    from ckptflow.plan.index import Index
    from ckptflow.plan.output import Plan


def _remove_all_but(folder: Path, kept: Collection[Path]) -> None:
    for path in set(folder.iterdir()).difference(kept):
        if path.is_dir():
            remove_tree(path)
        else:
            path.unlink(missing_ok=True)


def record_snapshot(snapshot: Snapshot, paths: SourcePaths) -> None:
    """Also forgets the model's earlier states, unless a published result was made of them."""
    snapshot.outwait_clock()
    write_record(paths.snapshot, snapshot)
    in_use = (found.build.source_paths.folder for found in state.published_under(BUILDS / paths.model, "*/*"))
    _remove_all_but(paths.folder.parent, {paths.folder, *in_use})


def abandon_builds(result: ResultPaths, but: BuildPaths | None = None) -> None:
    """Discards what is staged. The records go first, so that none can outlive the files that it describes."""
    published = state.read_published(result)
    kept = {build.folder for build in (but, published and published.build) if build}
    for folder in {saved.parent for saved in result.records.glob("*/*/saved.json")} - kept:
        remove_tree(folder)
    discard(result.staged, result.folder)


@contextmanager
def _working_on(build: BuildPaths) -> Iterator[None]:
    """A job can outlive the Snakemake that started it, so jobs on one result take turns."""
    with exclusive(build.result.lock, wait=True):
        try:
            yield
        except BaseException:
            abandon_builds(build.result)
            raise


def _manifest_in(folder: Path) -> Manifest | None:
    manifest = state.read_if_valid(folder / MANIFEST, Manifest)
    return manifest if manifest and is_unedited(folder / MANIFEST) else None


def _reusable(build: BuildPaths, plan_digest: str, snapshot: Snapshot) -> Saved | None:
    """The early cut-off: the published files, if this build would write the very same."""
    published, folder = state.read_published(build.result), build.result.folder
    if build.build.endswith(FORCED) or not published or not (manifest := _manifest_in(folder)):
        return None
    written = published.written
    if (written.plan, written.files, written.content.size) != (plan_digest, manifest.files, snapshot.size):
        return None
    if not written.is_in(folder) or (published.build.source != build.source and snapshot.content() != written.content):
        return None
    manifest = sealed(replace(manifest, tools=tool_versions(manifest.target)))
    return Saved(manifest, replace(written, stamps=state.stamps_in(folder, written.files)), is_reused=True)


def save_result(index: "Index", plan: "Plan", build: BuildPaths, threads: int) -> None:
    from ckptflow.workflow.recipes import plan_digest

    result, snapshot = build.result, read_record(build.source_paths.snapshot, Snapshot)
    with _working_on(build):
        abandon_builds(result, but=build)
        if saved := _reusable(build, digest := plan_digest(index, plan), snapshot):
            write_record(build.saved, saved)
            return
        from ckptflow.stages.save import save

        check_replaceable(result.folder, index.source, state.owned_files(result))
        if not share_a_mount(result.staged, result.folder.parent):
            raise ResourceError(f"{result.folder}: is on another mount than results/; link results/ as a whole instead")
        save(index, plan, result.staged, threads, log_progress(), memo=DIGESTS)
        manifest = read_record(result.staged / MANIFEST, Manifest)
        stamps, name = state.stamps_in(result.staged, manifest.files), index.source.checkpoint.place.name
        written = Written(manifest.files, stamps, snapshot.content(), digest, name, usage_so_far())
        write_record(build.saved, Saved(manifest, written, is_reused=False))


def _find(result: ResultPaths, saved: Saved) -> Path:
    """Where a build's files are: still staged, or in results/ already."""
    if (result.staged / MANIFEST).exists() and saved.written.is_in(result.staged):
        return result.staged
    discard(result.staged, result.folder)  # which finishes a swap that was killed half-way
    if not saved.written.is_in(result.folder):
        raise InputError(f"{result.folder}: its new build has gone or was changed; run again")
    return result.folder


def _passed_before(build: BuildPaths, saved: Saved, level: Level) -> Verified | None:
    """The published files' verification, if it was this very one. A later failure takes the level off the manifest."""
    published, manifest = state.read_published(build.result), _manifest_in(build.result.folder)
    if build.check.endswith(FORCED) or not saved.is_reused or not published or not manifest:
        return None
    is_same = published.build.check_recipe == build.check_recipe and manifest.verification == level
    return state.read_if_valid(published.build.verified, Verified) if is_same else None


def verify_result(
    index: "Index", plan: "Plan", build: BuildPaths, level: Level, threads: int, text: Path | None
) -> None:
    with _working_on(build):
        saved = read_record(build.saved, Saved)
        folder = _find(build.result, saved)
        if not (verified := _passed_before(build, saved, level)):
            from ckptflow.stages.verify import verify

            cache = build.source_paths.folder / "forward-pass"
            record = verify(index, plan, folder, level, threads, text=text, cache=cache, progress=log_progress())
            verified = Verified(record, usage_so_far())
        write_record(build.verified, verified)


def publish_result(build: BuildPaths, run: str | None) -> None:
    """If this job fails, Snakemake puts the previous manifest back, so it must not fail after the swap."""
    result = build.result
    with _working_on(build):
        saved, record = read_record(build.saved, Saved), read_record(build.verified, Verified).record
        folder, manifest = _find(result, saved), replace(saved.manifest, verification=record.level)
        previously_owned, names = state.owned_files(result), {*manifest.files, MANIFEST}
        pending = result.published.with_suffix(".pending")
        write_record(result.verification, record)
        write_record(pending, Published(build, saved.written, state.manifest_digest(to_json(manifest)), run))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        write_record(folder / MANIFEST, manifest)
        if folder == result.staged:
            try:
                publish(folder, result.folder, read_record(build.source_paths.source_json, Source), previously_owned)
            except ResourceError:
                if not saved.written.is_in(result.folder):
                    raise
        pending.replace(result.published)
        with suppress(OSError):
            write_record(result.owned, sorted(names))
            _forget_all_but(build)


def _forget_all_but(build: BuildPaths) -> None:
    result = build.result
    locks = result.records.glob(f"{result.lock.name}*")
    _remove_all_but(result.records, {build.plan.parent, result.owned, result.published, result.verification, *locks})
    _remove_all_but(build.plan.parent, {build.plan, build.folder})
    _remove_all_but(build.folder, {build.saved, build.verified})


def discard_leftovers(result: ResultPaths) -> None:
    with suppress(BlockingIOError), exclusive(result.lock, wait=False):  # or else a job is still writing there
        abandon_builds(result)
