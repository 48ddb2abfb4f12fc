"""Conversions with a fault planted in one stage."""

from msgspec.structs import replace

from ckptflow import VerificationError
from ckptflow.spec import settings
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save
from ckptflow.stages.verify import verify


class Run:
    """One conversion. A fault does the stages up to `verify` its own way."""

    def __init__(self, source, target, folder):
        self.source, self.index, self.target, self.folder = source, source(), target, folder

    def convert(self, index=None, change=lambda tensors: tensors):
        self.plan = with_tensors(remap(index or self.index, self.target), change)
        save(index or self.index, self.plan, self.folder)

    def verdict(self):
        try:
            return verify(self.index, self.plan, self.folder, "full").verdict
        except VerificationError as error:
            return str(error)

    def misread(self, **fields):
        self.index = replace(self.index, model=replace(self.index.model, **fields))


def with_tensors(plan, change):
    return replace(plan, weights=[replace(file, tensors=change(file.tensors)) for file in plan.weights])


def mapping(changed):
    """A fault in the tables. `changed` takes the canonical views and the spec, and returns the views to replace."""

    def plant(run):
        model = run.index.model
        run.misread(tensors=model.tensors | changed(model.tensors, model.spec))
        run.convert()

    return plant


def misread(spec, changes):
    """A model with one RoPE has it for its sliding layers too."""
    local = {f"local_{path}": value for path, value in changes.items() if path.startswith("rope.")}
    return settings.changed(spec, (local if spec.local_rope == spec.rope else {}) | changes)


def config(changed, unrecorded_by=None):
    """Misread, so that the index is wrong too; only miswritten where the source's files do not record it."""

    def plant(run):
        true, spec = run.index, run.index.model.spec
        run.misread(spec=misread(spec, changed(spec)))
        run.convert()
        if true.model.format == unrecorded_by:
            run.index = true

    return plant


def logits(place):
    return rf"FAILED: logits differ by \S+, against a tolerance of \S+; the first to diverge is {place}[^;]*$"
