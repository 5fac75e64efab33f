"""Stores models and checkpoints as safetensors files with a kind, a format version and a checksum."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from reid_dist.config.migrations import migrate_tensors
from reid_dist.errors import UserError
from reid_dist.storage.files import write_atomically

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 3  # docs/architecture.md lists the differences
_METADATA_KEY = "reid_dist"  # one key, because safetensors orders multiple keys nondeterministically


class CorruptFileError(UserError):
    """Signals that a tensor file is truncated, modified or of an unexpected kind."""


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write CPU `tensors` and JSON `metadata` to `path` atomically. Raise `OSError` if the write fails."""
    from safetensors.torch import save_file

    use_counts = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    contiguous = {  # safetensors rejects tensors that share storage
        name: (tensor.clone() if use_counts[tensor.untyped_storage().data_ptr()] > 1 else tensor).contiguous()
        for name, tensor in tensors.items()
    }
    header = {"kind": kind, "format_version": FORMAT_VERSION, **metadata}
    header["crc32"] = _compute_checksum(contiguous, header)
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            save_file(contiguous, temporary_path, {_METADATA_KEY: json.dumps(header)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(mode)  # safetensors ignores the umask


def read_tensors(path: Path, *kinds: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and metadata of `path`. Raise `CorruptFileError` unless it is intact and one of `kinds`."""
    try:
        # safetensors accepts only UTF-8 paths, and opens its path twice, between which a writer may replace the file.
        with path.open("rb") as stream, safe_open(f"/dev/fd/{stream.fileno()}", "pt") as file:
            header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, ValueError, RecursionError) as error:
        raise CorruptFileError(f"{path} is corrupt or is not a .safetensors file ({error}).") from error
    if not isinstance(header, dict) or header.get("kind") not in kinds:
        raise CorruptFileError(f"{path} is not a reid-dist {' or '.join(kinds)}.")
    if header.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{path} has format version {header.get('format_version')}, which requires a newer reid-dist.")
    if header.pop("crc32", None) != _compute_checksum(tensors, header):
        raise CorruptFileError(f"{path} is corrupt: its checksum does not match.")
    return migrate_tensors(tensors, header["format_version"]), header


def extract_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with `prefix` removed from the names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _compute_checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> int:
    import torch

    crc = zlib.crc32(json.dumps(header).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(f"{name}{list(tensors[name].shape)}".encode(), crc)
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc
