"""Makes `--delete-all-output` delete a result's files along with its manifest.

They cannot be declared as outputs. Snakemake deletes an output before the job that replaces it, or else copies it, so
a killed rebuild would lose the previous result, or every rebuild would copy its weights.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from ckptflow.records.manifest import MANIFEST
from ckptflow.workflow import state
from ckptflow.workflow.jobs import discard_leftovers
from ckptflow.workflow.paths import RESULTS, ResultPaths


def delete_results_with_their_manifests(dag: Any) -> None:
    delete_outputs = dag.clean

    async def clean(only_temp: bool = False, dryrun: bool = False) -> None:
        outputs = (Path(output) for job in dag.jobs for output in job.output if not only_temp)
        folders = [path.parent for path in outputs if path.name == MANIFEST and path.is_relative_to(RESULTS)]
        results = [ResultPaths(folder.relative_to(RESULTS).as_posix()) for folder in sorted(folders)]
        for result in results:
            _delete_files(result, dryrun)
        await delete_outputs(only_temp=only_temp, dryrun=dryrun)
        for result in [] if dryrun else results:
            _delete_records(result)

    dag.clean = clean


def _delete_files(result: ResultPaths, dryrun: bool) -> None:
    """Only those that the workflow wrote."""
    if not dryrun and result.records.exists():
        discard_leftovers(result)
    for path in (result.folder / name for name in state.owned_files(result) if name != MANIFEST):
        if path.is_file():
            logger.info(f"{'Would delete' if dryrun else 'Deleting'} {path}")
            if not dryrun:
                path.unlink()


def _delete_records(result: ResultPaths) -> None:
    shutil.rmtree(result.records, ignore_errors=True)
    inner = sorted((path for path in result.folder.rglob("*") if path.is_dir()), reverse=True)
    for folder in (*inner, result.folder, *result.folder.parents[:2]):
        with suppress(OSError):  # one that holds a person's files stays
            folder.rmdir()
