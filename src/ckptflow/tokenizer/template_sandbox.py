"""A program that renders one chat template for several conversations, with JSON on standard input and output.

A template is a stranger's text. Jinja's sandbox keeps it from Python's objects, and the limits on this process keep it
from the machine's memory and time. The arguments are the folders that hold Jinja.
"""

import json
import resource
import sys
import time
from contextlib import suppress

_SECONDS, _MEMORY_BYTES, _PROMPT_BYTES = 3, 256 << 20, 1 << 16


def _limit_this_process() -> None:
    seconds = round(time.process_time()) + _SECONDS
    for limit, most in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, resource.getrlimit(limit)[1]))


def main() -> None:
    sys.path += sys.argv[1:]
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    job = json.load(sys.stdin)
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    prompts: list[str | None] = [None] * len(job["conversations"])
    _limit_this_process()
    with suppress(Exception):  # a template can fail in any way
        template = jinja.from_string(job["template"], {"strftime_now": lambda _: job["date"]})
        for number, messages in enumerate(job["conversations"]):
            with suppress(Exception):
                prompt = template.render(job["variables"], messages=messages)
                prompts[number] = prompt if len(prompt.encode()) <= _PROMPT_BYTES else None
    json.dump(prompts, sys.stdout)


if __name__ == "__main__":
    main()
