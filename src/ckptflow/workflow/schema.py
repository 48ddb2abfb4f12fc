"""Checks a config against `config/schema.json`, and words what is wrong."""

from typing import Any

from jsonschema import Draft202012Validator

from ckptflow.errors import InputError, unknown
from ckptflow.records.documents import read_mapping
from ckptflow.workflow.home import HOME


def check_schema(config: dict[str, Any]) -> None:
    errors = Draft202012Validator(read_mapping(HOME / "config/schema.json")).iter_errors(config)
    # A misspelt key also makes a required one absent, and is the more useful of the two.
    error = min(errors, key=lambda error: error.validator != "additionalProperties", default=None)
    if error is None:
        return
    schema: Any = error.schema
    place = ".".join(map(str, error.absolute_path))
    problem = error.message
    if error.validator == "additionalProperties":
        misspelt = next(key for key in error.instance if key not in schema["properties"])
        problem = str(unknown("key", misspelt, schema["properties"]))
    elif error.validator != "required" and "description" in schema:
        problem = f"expected {schema['description']}"  # without the value, which may be a URL with a password
    raise InputError(f"{place}: {problem}" if place else problem)
