"""Damaging a checkpoint in anyshard's own format."""

import json

import pytest
from hypothesis import strategies as st

from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native.manifest import write_manifest
from anyshard.checkpoint.native.read import verify_checkpoint
from anyshard.errors import DamagedCheckpointError


def assert_a_flipped_bit_is_found(folder, files, data):
    file = data.draw(st.sampled_from(sorted(files)))
    content = bytearray(original := file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(content)
    try:
        with pytest.raises(DamagedCheckpointError, match=file.name):
            verify_checkpoint(open_checkpoint(folder))
    finally:
        file.write_bytes(original)


def alter_manifest(folder, change, original):
    """Alter the manifest and give it a right checksum, as a faulty writer would."""
    manifest = json.loads((original / "manifest.json").read_text())
    del manifest["format"], manifest["checksum"]
    change(manifest)
    write_manifest(folder, manifest)
    return folder
