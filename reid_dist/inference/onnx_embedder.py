"""Runs an exported or third-party ONNX model through the `Embedder` interface."""

import base64
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reid_dist.errors import UserError, require_extra
from reid_dist.inference.embedder import Embedder
from reid_dist.inference.fingerprints import compute_fingerprint
from reid_dist.inference.preprocessing import PIXELS, Preprocessing, parse_pixels, parse_preprocessing

log = logging.getLogger(__name__)

# The keys are stored in this order, because `is_generated_file` searches the end of the file for FINGERPRINT.
PREPROCESSING, HISTORY, FINGERPRINT = "preprocessing", "reid_dist_history", "reid_dist_model"
DEFAULT_SIZE = (256, 128)
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


class OnnxEmbedder(Embedder):
    """Runs the ONNX model at `path`. `pixels`, `size`, `mean`, `std` and `channels` describe a third-party input."""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        flip: bool = False,
        pixels: str | None = None,
        size: tuple[int, int] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        channels: str | None = None,
    ) -> None:
        self.session = _create_session(path, device)
        self._session_device = device
        self._file_contents = _read_model_files(path)
        self.device = torch.device("cpu")
        self.flip = flip
        self.precision = "ONNX"
        self.decoded, self.classes = {}, []
        model_input, *extra_inputs = self.session.get_inputs()
        shape = [length if isinstance(length, int) and length > 0 else None for length in model_input.shape]
        if extra_inputs or len(shape) != 4 or 3 not in (shape[1], shape[3]) or model_input.type not in _INPUT_DTYPES:
            actual = f"{model_input.type} {model_input.shape}" + " and additional inputs" * bool(extra_inputs)
            raise UserError(f"{path} must accept one batch of RGB images, not {actual}.")
        self.input_name, self.dtype = model_input.name, _INPUT_DTYPES[model_input.type]
        self.fixed_batch_size = shape[0]
        self.channels_first = shape[1] == 3
        height, width = shape[2:] if self.channels_first else shape[1:3]
        self.size = height or (size or DEFAULT_SIZE)[0], width or (size or DEFAULT_SIZE)[1]
        if size and tuple(size) != self.size:
            raise UserError(f"{path} has the fixed input size {self.size[0]}x{self.size[1]}, but --size is {size}.")

        metadata = self.session.get_modelmeta().custom_metadata_map
        exported_pixels = self._read_metadata(path, metadata)
        if mean is None and std is None and not (pixels := pixels or exported_pixels):
            raise UserError(
                f"{path} does not state its input normalization. Pass --pixels imagenet (torchreid, boxmot), 0-255 "
                "(a uint8 input, or normalization in the graph as in fast-reid) or 0-1, or --mean R G B --std R G B. "
                "Add --channels BGR if the model takes BGR."
            )
        self.preprocessing = parse_preprocessing(pixels, mean, std, channels)
        if exported_pixels and self.preprocessing != Preprocessing(*PIXELS[exported_pixels]):
            raise UserError(f"The metadata of {path} states RGB pixels {exported_pixels}, not {self.preprocessing}.")
        if self.dtype is np.uint8 and (self.preprocessing.mean, self.preprocessing.std) != PIXELS["0-255"]:
            raise UserError(f"{path} has a uint8 input, which requires --pixels 0-255, not {self.preprocessing}.")
        if not exported_pixels:
            log.info("Input of %s: %sx%s, pixels %s", path.name, *self.size, self.preprocessing)
        graph_bytes, *external_data = self._file_contents.values()
        base_chunks = [f"{self.size} {self.preprocessing}".encode(), graph_bytes]
        self.fingerprint = metadata.get(FINGERPRINT) or compute_fingerprint(base_chunks, external_data)
        try:
            self.dimensions = self._embed_batch(torch.zeros(2, *self.size, 3, dtype=torch.uint8)).shape[1]
        except Exception as error:  # onnxruntime's errors share no base class
            raise UserError(f"{path} fails on images of {self.size[0]}x{self.size[1]}: {error}") from error

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"session": None}  # an InferenceSession cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with tempfile.TemporaryDirectory() as directory:  # the original files may have been replaced or deleted
            paths = [Path(directory, name) for name in self._file_contents]
            for path, content in zip(paths, self._file_contents.values(), strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self.session = _create_session(paths[0], self._session_device)

    def _read_metadata(self, path: Path, metadata: dict[str, str]) -> str | None:
        """Set `split`, `train_image_hashes` and `interpolation`. Return a reid-dist export's key in PIXELS, or None."""
        self.interpolation = "bilinear"
        try:
            history = json.loads(metadata.get(HISTORY, '{"split": {"share": 0}, "seen": null}'))
            self.split, hashes = history["split"], history["seen"]
            self.train_image_hashes = None if hashes is None else np.frombuffer(base64.b64decode(hashes), "<u8")
            if FINGERPRINT not in metadata:
                return None
            # The first exports had a uint8 input and no PREPROCESSING key.
            preprocessing = json.loads(metadata.get(PREPROCESSING, '{"pixels": "0-255"}'))
            pixels = parse_pixels(preprocessing["pixels"])
            self.interpolation = "bicubic" if "bicubic" in preprocessing.get("resize", "") else "bilinear"
            return pixels
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The metadata {HISTORY} or {PREPROCESSING} of {path} is corrupt.") from error

    def _embed_batch(self, pixels: Tensor) -> Tensor:
        features = self._run_session(array := pixels.numpy())
        return torch.from_numpy((features + self._run_session(array[:, :, ::-1])) / 2 if self.flip else features)

    def _run_session(self, pixels: np.ndarray) -> np.ndarray:
        x = pixels if self.dtype is np.uint8 else self.preprocessing.normalize_pixels(pixels).astype(self.dtype)
        x = x[..., ::-1] if self.preprocessing.channels == "BGR" else x
        x = x.transpose(0, 3, 1, 2) if self.channels_first else x
        batch_size = self.fixed_batch_size or len(x)
        padded = np.ascontiguousarray(np.resize(x, (len(x) + -len(x) % batch_size, *x.shape[1:])))
        batches = np.split(padded, len(padded) // batch_size)
        outputs = [self.session.run(None, {self.input_name: batch})[0].reshape(batch_size, -1) for batch in batches]
        return np.concatenate(outputs, dtype=np.float32)[: len(x)]


def require_onnx(required_by: str) -> None:
    """Check for the `onnx` extra and disable telemetry. This must be called before onnxruntime is imported."""
    for module in "onnx", "onnxscript", "onnxruntime":
        require_extra(module, "onnx", required_by)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _create_session(path: Path, device: torch.device) -> Any:
    require_onnx("An ONNX model")
    import onnxruntime

    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    on_gpu = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    providers = [("CUDAExecutionProvider", {"device_id": device.index})] * on_gpu
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # by default, every rank would use all cores
    try:
        return onnxruntime.InferenceSession(path, options, providers=[*providers, "CPUExecutionProvider"])
    except Exception as error:
        raise UserError(f"onnxruntime cannot load {path}: {error}") from error


def _read_model_files(path: Path) -> dict[str, bytes]:
    """Return the contents of the model file, then of its external data files, keyed by relative path."""
    import onnx

    def find_locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for child in value if isinstance(value, Sequence) else [value]:
                    yield from find_locations(child)

    contents = {path.name: path.read_bytes()}
    for location in sorted(set(find_locations(onnx.load_from_string(contents[path.name])))):
        if Path(location).is_absolute() or ".." in Path(location).parts or not (path.parent / location).is_file():
            raise UserError(f"The external data {location!r} of {path} must be a file in the same directory.")
        contents[location] = (path.parent / location).read_bytes()
    return contents
