"""Computes a perceptual hash that is invariant to recompression and resizing, and finds near-duplicates with it.

A hash is the signs of the 16 x 8 lowest DCT coefficients of the luminance, then the mean colors of a 4 x 2 grid.
Model files store these hashes, so a change to them needs a new format version.
"""

import numpy as np
from PIL import Image

_HEIGHT, _WIDTH = 32, 16
_SIGN_BYTES = 16
HASH_BYTES = _SIGN_BYTES + 4 * 2 * 3
_MIN_CONTRAST = 2  # standard deviation of a thumbnail, in 8-bit intensity levels
# On Market-1501, recompressed and resized copies differ by at most 6 bits and 3 levels, and no test image is within
# 20 bits of a training image.
_MAX_BIT_DISTANCE, _MAX_COLOR_DISTANCE = 10, 6
_CANDIDATE_OFFSETS = range(-4, 4)


def create_thumbnail(rgb: Image.Image) -> np.ndarray:
    """Resize `rgb` to a (32, 16, 3) uint8 array for `hash_thumbnails`."""
    return np.asarray(rgb.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR))


def hash_thumbnails(thumbnails: list[np.ndarray]) -> np.ndarray:
    """Return (n, HASH_BYTES) uint8 hashes. The hash of a featureless image is all zeros."""
    channels = np.array(thumbnails, np.float32).reshape(-1, _HEIGHT, _WIDTH, 3).transpose(0, 3, 1, 2).copy()
    luminance = np.einsum("nchw,c->nhw", channels, np.array([0.299, 0.587, 0.114], np.float32))
    coefficients = _create_dct_basis(_HEIGHT) @ luminance @ _create_dct_basis(_WIDTH).T
    signs = np.packbits(coefficients > 0, axis=2).reshape(-1, _SIGN_BYTES)
    colors = channels.reshape(-1, 3, 4, 8, 2, 8).sum(3).sum(4).reshape(-1, HASH_BYTES - _SIGN_BYTES) / 64
    has_contrast = channels.std((2, 3)).max(1) >= _MIN_CONTRAST
    return np.hstack([signs, colors.round().astype(np.uint8)]) * has_contrast[:, None]


def find_near_duplicates(hashes: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the index of a near-duplicate in `references`, or -1, for each row of `hashes`, in O(n log n) time.

    Candidates are the references that are nearest in brightness among those with an equal 32-bit band of signs.
    """
    duplicates = np.full(len(hashes), -1)
    if not len(references):
        return duplicates
    has_features = hashes.any(1)
    for keys, reference_keys in zip(_compute_band_keys(hashes), _compute_band_keys(references), strict=True):
        order = np.argsort(reference_keys, kind="stable")
        sorted_keys = reference_keys[order]
        insertion_indices = np.searchsorted(sorted_keys, keys)
        for offset in _CANDIDATE_OFFSETS:
            positions = (insertion_indices + offset).clip(0, len(order) - 1)
            rows = np.flatnonzero((sorted_keys[positions] >> 16 == keys >> 16) & has_features & (duplicates < 0))
            candidates = order[positions[rows]]
            is_near = _compare_hashes(hashes[rows], references[candidates])
            duplicates[rows[is_near]] = candidates[is_near]
    return duplicates


def _create_dct_basis(length: int) -> np.ndarray:
    """Return the (length // 2, length) DCT-II basis of the lower half of the frequencies."""
    return np.cos(np.pi / length * np.outer(np.arange(length // 2), np.arange(length) + 0.5)).astype(np.float32)


def _compute_band_keys(hashes: np.ndarray) -> np.ndarray:
    """Return (4, n) sort keys: a band of signs, followed by 16 bits of brightness."""
    bands = hashes[:, :_SIGN_BYTES].copy().view("<u4").T.astype(np.int64)
    return bands << 16 | hashes[:, _SIGN_BYTES:].sum(1, np.int64)


def _compare_hashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which `first` and `second` are near-duplicates."""
    bit_distance = np.bitwise_count(first[:, :_SIGN_BYTES] ^ second[:, :_SIGN_BYTES]).sum(1)
    color_distance = np.abs(first[:, _SIGN_BYTES:].astype(np.int16) - second[:, _SIGN_BYTES:]).max(1)
    return (bit_distance <= _MAX_BIT_DISTANCE) & (color_distance <= _MAX_COLOR_DISTANCE) & second.any(1)
