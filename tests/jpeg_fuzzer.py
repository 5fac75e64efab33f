"""Corrupts JPEGs at random, and decodes those that the scan accepts with both loaders.

Usage: jpeg_fuzzer.py OUTPUT_DIRECTORY IMAGE_COUNT
"""

import io
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from reid_dist.data.datasets.dataset_index import create_image_set
from reid_dist.data.datasets.scan import scan_images
from reid_dist.data.images import create_decode_pool
from reid_dist.data.pipeline.dali_loader import DaliLoader
from reid_dist.data.pipeline.torch_loader import TorchLoader

output_directory = Path(sys.argv[1])
image_count = int(sys.argv[2])
rng = np.random.default_rng(0)
image = Image.fromarray(rng.integers(256, size=(6, 3, 3), dtype=np.uint8)).resize((24, 48))
(exif := Image.Exif())[274] = 1
for index in range(image_count):
    options = {"progressive": index % 2, "subsampling": index % 3, "restart_marker_blocks": index % 5 // 4}
    image.save(file := io.BytesIO(), "JPEG", exif=exif, **options)
    content = bytearray(file.getvalue())
    marker_offsets = [offset for offset in range(2, len(content)) if content[offset] == 0xFF]
    if rng.random() < 0.7:
        offset = rng.choice(marker_offsets) + rng.integers(8) * rng.integers(2)
    else:
        offset = rng.integers(len(content))
    content[offset : offset + rng.choice([0, 1, 1, 3])] = rng.bytes(rng.choice([0, 1, 1, 3]))
    (output_directory / f"{index}.jpg").write_bytes(content)

paths = [f"{output_directory}/{index}.jpg" for index in range(image_count)]
(images,) = scan_images({"fuzzed": create_image_set(paths, [0] * image_count)}).values()
images = images.select_rows(images.errors == "")
with create_decode_pool() as pool:
    loader = DaliLoader(images, (48, 24), torch.device("cpu"), pool, 1)
    for index, path in enumerate(images.paths):
        print(path, file=sys.stderr)
        actual = loader.decode_images(np.array([index])).float()
        expected = TorchLoader.decode_images(loader, np.array([index])).float()
        assert (actual - expected).abs().mean() < 1
print(images.dali_decodable.sum(), (~images.dali_decodable).sum())
