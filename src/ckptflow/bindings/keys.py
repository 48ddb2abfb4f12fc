"""The rows of a config table. One row serves reading and writing."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptflow.records.documents import as_type
from ckptflow.spec import Settings
from ckptflow.spec.settings import FIELDS

Config = dict[str, Any]
Translation = Callable[[Any, Settings], Any]


class UnhandledError(Exception):
    """The config is sound, but describes something that no spec can state."""


def implied(name: str) -> str:
    """A key that no file holds, because the tensors tell its value or the user has to."""
    return f"({name})"


def recorded(config: Mapping[str, Any]) -> Config:
    """Without implied keys."""
    return {name: value for name, value in config.items() if not name.startswith("(")}


class KeyRow:
    name = ""  # a variant's row replaces its parent's row of the same name
    names: tuple[str, ...] = ()  # the config keys that it reads
    carries: Mapping[str, str] = {}  # path -> the key by which messages name it

    def read(self, config: Config, settings: Settings) -> None:
        """Sets the paths that `config` states."""

    def write(self, settings: Settings) -> Config:
        """As much of the settings as the keys can state. What is lost shows on reading them back."""
        return {}

    def obstacles(self, settings: Settings) -> Iterator[str]:
        return iter(())


def _as_it_is(value: Any, settings: Settings) -> Any:
    return value


class Key(KeyRow):
    """A key and the paths that it sets. If it is absent or null, they stay as they are.

    `read` and `write` translate its value, which is then of type `kind`. An alias wins over the name. A key with a
    `default` is left out, not null, where there is nothing to write. Messages name it as `called`.
    """

    def __init__(
        self,
        name: str,
        *paths: str,
        default: Any = None,
        kind: Any = None,
        read: Translation = _as_it_is,
        write: Translation = _as_it_is,
        aliases: tuple[str, ...] = (),
        called: str | None = None,
    ) -> None:
        self.name, self.names, self.carries = name, (*aliases, name), dict.fromkeys(paths, called or name)
        self._default, self._kind, self._read, self._write = default, kind or FIELDS[paths[0]].type, read, write

    def read(self, config: Config, settings: Settings) -> None:
        name = next((name for name in self.names if name in config), self.name)
        if (value := config.get(name, self._default)) is not None:
            settings.update(dict.fromkeys(self.carries, self._read(as_type(value, self._kind, name), settings)))

    def write(self, settings: Settings) -> Config:
        values = [settings[path] for path in self.carries]
        value = self._write(next(filter(None, values), values[0]), settings)
        return {} if value is None and self._default is not None else {self.name: value}


class Has(Key):
    """A flag that the presence of a tensor sets, or with `absent` its absence."""

    def __init__(self, tensor: str, *paths: str, absent: bool = False) -> None:
        def flag(value: bool, settings: Settings) -> bool:
            return value != absent

        super().__init__(implied(tensor), *paths, default=False, read=flag, write=flag)


class Fixed(KeyRow):
    """What the program hard-codes, where that is not the architecture's own setting. It may be a function."""

    def __init__(self, path: str, value: Any) -> None:
        self.name, self._value = path, value

    def read(self, config: Config, settings: Settings) -> None:
        settings[self.name] = self._value


class Ignored(KeyRow):
    """A key that files have, and that tells nothing more of the function. `value`, or its result, is written."""

    def __init__(self, name: str, value: Any = None) -> None:
        self.name, self.names, self._value = name, (name,), value

    def write(self, settings: Settings) -> Config:
        return (
            {} if self._value is None else {self.name: self._value(settings) if callable(self._value) else self._value}
        )


class Only(KeyRow):
    """A key that the program obeys, and that we handle only at these values or absent."""

    def __init__(self, name: str, *values: Any, is_written: bool = False) -> None:
        self.name, self.names, self._values, self._is_written = name, (name,), values, is_written

    def write(self, settings: Settings) -> Config:
        return {self.name: self._values[0]} if self._is_written else {}

    def read(self, config: Config, settings: Settings) -> None:
        if (value := config.get(self.name)) not in (None, *self._values):
            raise UnhandledError(f"{self.name} is {value!r:.80}, which changes the model's function and is not handled")


class Require(KeyRow):
    """A condition on several settings at once. `check` gives the reason if it does not hold.

    If it is named after a path, its reason takes the place of the one that would be derived for that path.
    """

    @staticmethod
    def name_for(name: str) -> str:
        return f"require {name}"

    def __init__(self, name: str, check: Callable[[Settings], str | None]) -> None:
        self.name, self._check = self.name_for(name), check

    def obstacles(self, settings: Settings) -> Iterator[str]:
        return filter(None, [self._check(settings)])
