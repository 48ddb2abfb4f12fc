"""What stops a check before it has compared anything."""


class MismatchError(Exception):
    """The files can be read, but their program would refuse them, or would run another model than the source's."""


class NotRunnableError(Exception):
    """transformers cannot run this kind of model here, which says nothing against the files."""
