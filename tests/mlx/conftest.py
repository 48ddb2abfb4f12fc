from functools import cache

import pytest
import torch
from support.mlx import MODELS
from support.models import save_tiny


@pytest.fixture(scope="package")
def saved(tmp_path_factory):
    """An architecture's tiny model as transformers saves it. Tests must not change it."""

    @cache
    def folder(name, dtype="float32"):
        model_type, settings, _ = MODELS[name]
        return save_tiny(tmp_path_factory.mktemp(name) / "source", model_type, getattr(torch, dtype), **settings)

    return folder
