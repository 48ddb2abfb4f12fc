"""Clean checkpoints, and copies of them for a test to disturb."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import edit_json, save_tiny

MODELS = {"llama": ("llama", {}), "tied": ("llama", {"tie_word_embeddings": True}), "gpt2": ("gpt2", {})}


class Folder:
    """A Hugging Face folder. Each method that stores the weights another way removes the old ones."""

    def __init__(self, path):
        self.path = path
        self.tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}

    def __truediv__(self, name):
        return self.path / name

    def remove(self, *names):
        for name in names:
            (self / name).unlink(missing_ok=True)

    def write(self, name, content):
        (self / name).parent.mkdir(exist_ok=True)
        (self / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def change(self, name, change):
        self.write(name, change((self / name).read_bytes()))

    def config(self, *remove, **fields):
        edit_json(self / "config.json", remove, **fields)

    def save(self, root, name="pytorch_model.bin", **options):
        self.remove("model.safetensors")
        (save_file if name.endswith(".safetensors") else torch.save)(root, self / name, **options)

    def update(self, tensors, without=None):
        self.save({name: tensor for name, tensor in (self.tensors | tensors).items() if name != without})

    def map(self, name=lambda name: name, tensor=lambda tensor: tensor):
        self.save({name(key): tensor(value) for key, value in self.tensors.items()})

    def shard(self, whole="model.safetensors"):
        stem, suffix = whole.split(".")
        places = {name: f"{stem}-0000{n % 2 + 1}-of-00002.{suffix}" for n, name in enumerate(self.tensors)}
        for file in set(places.values()):
            self.save({name: self.tensors[name] for name in places if places[name] == file}, file)
        self.write(f"{whole}.index.json", json.dumps({"metadata": {}, "weight_map": places}))


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    @cache
    def of(model):
        model_type, settings = MODELS[model]
        folder = save_tiny(tmp_path_factory.mktemp(model), model_type, **settings)
        # Values that every float dtype holds, so that a test may store them in any.
        tensors = load_file(folder / "model.safetensors")
        save_file({name: (t * 64).round() / 64 for name, t in tensors.items()}, folder / "model.safetensors")
        return folder

    return of


@pytest.fixture
def copy_of(clean, tmp_path):
    return lambda model: Folder(shutil.copytree(clean(model), tmp_path / "source"))
