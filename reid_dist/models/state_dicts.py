"""Reads the state dict in a third-party weights file, without executing code from the file."""

import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from reid_dist.errors import UserError

StateDict = dict[str, Tensor]
_MAPPING_CLASS = re.compile(r"(?i)(dict|cfgnode|config)$")
_STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")


@dataclass(frozen=True)
class WeightFile:
    """Holds the content of a weights file that reid-dist did not write."""

    path: Path
    tensors: StateDict
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Holds the checkpoint's entries beside the state dict."""
    timm_config: Mapping[str, Any] = field(default_factory=dict)
    """Holds the result of `read_timm_config` if the file is from a timm repository on the Hugging Face Hub."""

    @property
    def is_from_fast_reid(self) -> bool:
        return all(any(f".{module}." in f".{key}" for key in self.tensors) for module in ("backbone", "heads"))


class _PickleStub:
    """Replaces any class that a pickle would import, such as a NumPy scalar or a scheduler."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _MappingStub:
    """Replaces a subclass of dict, such as a yacs config. torch's unpickler sets items only on built-in mappings."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_weight_file(file: str | Path) -> WeightFile:
    """Read `file`, and remove the prefixes of DataParallel and torch.compile from its keys."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"model.pretrained must be true, false or a weights file, and there is no file {path}.")
    error_message = f"{path} is corrupt or is not a .safetensors or PyTorch file that contains only tensors."
    try:
        content = checkpoint = load(path.read_bytes()) if path.suffix == ".safetensors" else _load_pickle(path)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise UserError(error_message) from error
    for key in _STATE_DICT_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{error_message} Save the model's state_dict() instead.")
    tensors = {str(key).replace("_orig_mod.", "").removeprefix("module."): value for key, value in content.items()}
    return WeightFile(path, tensors, {key: value for key, value in checkpoint.items() if isinstance(value, str | list)})


def _load_pickle(path: Path) -> Any:
    names = _list_pickle_globals(path)
    stubs: list[Any] = [(_MappingStub if _MAPPING_CLASS.search(name) else _PickleStub, name) for name in names]
    with torch.serialization.safe_globals(stubs), warnings.catch_warnings(), path.open("rb") as file:
        # Python 2 pickles bytes as str. torch warns that `encoding` has no effect with weights_only, but applies it.
        warnings.filterwarnings("ignore", "pickle_load_args")
        return torch.load(file, "cpu", weights_only=True, encoding="latin1")


def _list_pickle_globals(path: Path) -> list[str]:
    """Return the names that unpickling `path` would import. torch's allowlist takes precedence over their stubs."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise UserError(f"{path} is a TorchScript archive, which contains code. Pass its state_dict() instead.")
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:  # the legacy format has three pickled headers before the content
        operations = (operation for _ in range(4) for operation in pickletools.genops(file))
        names = {str(argument).replace(" ", ".") for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    return [name.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.") for name in names]


def list_mismatches(*states: StateDict) -> list[str]:
    """Return a line for each key whose shape differs between the two `states`: the expected and the actual one."""
    expected, actual = (
        {key: list(value.shape) for key, value in state.items() if not key.endswith("num_batches_tracked")}
        for state in states
    )
    keys = [key for key in expected | actual if expected.get(key) != actual.get(key)]
    return [f"{key}: expected {expected.get(key, 'no tensor')}, found {actual.get(key, 'no tensor')}" for key in keys]
