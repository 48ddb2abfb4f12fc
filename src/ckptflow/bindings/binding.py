"""One architecture in one format: its config keys, and whatever differs from the format's usual tensor rows."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.errors import InputError
from ckptflow.plan.layout import Row
from ckptflow.spec import Settings, Spec


class Fold(NamedTuple):
    """An exact way round a factor that the program fixes: `module` is scaled by the ratio of the two values."""

    path: str
    module: str


class Left(NamedTuple):
    """Tensors that are no part of the spec. A copy within the format keeps them; other formats say `note`."""

    pattern: str | Callable[[Spec], str]  # of bare names
    note: str = ""


class Binding:
    def __init__(
        self,
        name: str,
        *keys: KeyRow,
        without: Iterable[str] = (),
        defaults: Mapping[str, Any] = {},
        tensors: Callable[[Spec], Iterable[Row]] | None = None,
        renames: Mapping[str, str] = {},
        buffers: Iterable[str] = (),
        left: Iterable[Left] = (),
        folds: Iterable[Fold] = (),
        notes: Callable[[Spec], Iterable[str]] | None = None,
    ) -> None:
        """Each argument adds to what the parent architecture's binding has; see docs/adding-an-architecture.md."""
        self.name, self.keys, self.without = name, {row.name: row for row in keys}, set(without)
        self.defaults, self.renames = dict(defaults), dict(renames)
        self.buffers, self.left, self.folds = list(buffers), list(left), list(folds)
        self._tables, self._notes = [tensors] if tensors else [], [notes] if notes else []

    def after(self, parent: "Binding") -> "Binding":
        """This binding with all of `parent` that it does not replace."""
        inherited = {name: row for name, row in parent.keys.items() if name not in self.without}
        both = Binding(
            self.name,
            *(inherited | self.keys).values(),
            defaults=parent.defaults | self.defaults,
            renames=parent.renames | self.renames,
            buffers=parent.buffers + self.buffers,
            left=parent.left + self.left,
            folds=self.folds or parent.folds,
        )
        both._tables, both._notes = self._tables + parent._tables, parent._notes + self._notes
        return both

    @property
    def key_names(self) -> set[str]:
        return {name for row in self.keys.values() for name in row.names}

    def key_for(self, path: str) -> str | None:
        return next((row.carries[path] for row in reversed(self.keys.values()) if path in row.carries), None)

    def rows(self, spec: Spec) -> list[Row]:
        return [row for table in self._tables for row in table(spec)]

    def left_patterns(self, spec: Spec) -> list[tuple[re.Pattern[str], str]]:
        """Each with its note."""
        return [(re.compile(pattern(spec) if callable(pattern) else pattern), note) for pattern, note in self.left]

    def notes(self, spec: Spec) -> list[str]:
        return [note for notes in self._notes for note in notes(spec)]

    def read(self, config: Config, start: Mapping[str, Any]) -> Spec:
        """`start` has the settings that hold unless a key says otherwise. Errors do not name the file."""
        settings, config = Settings(start), self.defaults | config
        try:
            for row in self.keys.values():
                row.read(config, settings)
            return settings.spec()
        except KeyError as error:
            raise InputError(f"{self.key_for(error.args[0]) or error.args[0]} is missing; add it") from error

    def write(self, spec: Spec) -> Config:
        settings = Settings.of(spec)
        return {name: value for row in self.keys.values() for name, value in row.write(settings).items()}
