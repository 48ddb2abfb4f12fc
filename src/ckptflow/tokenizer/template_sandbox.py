"""A program that renders one chat template: JSON on standard input, the prompt on standard output.

A template is a stranger's text. Jinja's sandbox keeps it from Python's objects, and the limits on this process keep it
from the machine's memory and time.
"""

import json
import resource
import sys
from contextlib import suppress

from jinja2.sandbox import ImmutableSandboxedEnvironment

_LIMITS = {resource.RLIMIT_CPU: 3, resource.RLIMIT_AS: 256 << 20, resource.RLIMIT_CORE: 0}
_MAX_CHARACTERS = 1 << 16


def main() -> None:
    for limit, most in _LIMITS.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    template, variables = json.load(sys.stdin)
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    prompt = jinja.from_string(template).render(variables, strftime_now=lambda _: "{date}")
    sys.stdout.buffer.write(prompt[:_MAX_CHARACTERS].encode())


if __name__ == "__main__":
    main()
