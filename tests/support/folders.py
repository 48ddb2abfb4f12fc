from pathlib import Path


def names_in(folder):
    """Hidden ones too, in order."""
    return sorted(path.name for path in Path(folder).iterdir())
