"""What a manifest records, and that those of the first release still open."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import xxhash

from ckptflow.records.manifest import MANIFEST, portable, read_manifest
from ckptflow.stages.options import parse_target


def leaves(value, path=()):
    if not isinstance(value, dict) or not value:
        return {path: value}
    return {place: leaf for key, item in value.items() for place, leaf in leaves(item, (*path, key)).items()}


@pytest.mark.parametrize("name", ["gguf", "hf"])
def test_a_manifest_of_the_first_release_opens_whole(tmp_path, name):
    written = shutil.copy(Path(__file__).parent / f"released/{name}.json", tmp_path / MANIFEST)
    manifest = read_manifest(tmp_path)
    assert leaves(json.loads(written.read_text())).items() <= leaves(json.loads(msgspec.json.encode(manifest))).items()
    assert manifest.target.given_shard_size == {"gguf": None, "hf": 100_000}[name]


def test_an_imatrix_is_recorded_by_its_digest(tmp_path):
    (tmp_path / "imatrix").write_bytes(b"counts")
    target = portable(parse_target("gguf", "q4_0", imatrix=tmp_path / "imatrix"))
    assert target.imatrix == f"xxh3_128:{xxhash.xxh3_128_hexdigest(b'counts')}"
