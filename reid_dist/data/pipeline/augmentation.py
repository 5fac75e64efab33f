"""Defines the augmentations and samples their parameters. The loaders only apply these parameters."""

from dataclasses import dataclass, fields

import numpy as np

from reid_dist.config.schema import AugmentConfig

ERASE_FILL = (124, 116, 104)  # ImageNet's mean color
ERASE_AREA = (0.02, 0.4)
ERASE_ASPECT = (0.3, 3.3)
ERASE_ATTEMPTS = 10
LUMA = np.array([0.299, 0.587, 0.114])
# ImageNet's principal color components; each column of EIGENVECTORS is one component.
EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
EIGENVECTORS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])


@dataclass(frozen=True)
class Augmentation:
    """Stores the augmentation parameters of n images, in order of application. Coordinate pairs are (y, x)."""

    color_matrix: np.ndarray
    """Has shape (n, 3, 3), float32. A pixel becomes `matrix @ pixel + offset`, rounded and clipped to [0, 255]."""
    color_offset: np.ndarray
    """Has shape (n, 3), float32."""
    flip: np.ndarray
    """Has shape (n,), int32. A value of 1 flips the image horizontally."""
    shift: np.ndarray
    """Holds the (n, 2) int32 top-left corners of the crops. Pixels outside the image are black."""
    erase_corner: np.ndarray
    """Holds the (n, 2) int32 top-left corners of the erased boxes."""
    erase_size: np.ndarray
    """Holds the (n, 2) int32 sizes of the boxes to fill with `ERASE_FILL`, or zeros for no erasing."""

    def select_rows(self, indices: slice) -> "Augmentation":
        return Augmentation(*(getattr(self, field.name)[indices] for field in fields(self)))


def sample_augmentation(
    config: AugmentConfig, size: tuple[int, int], mean_luminance: np.ndarray, rng: np.random.Generator
) -> Augmentation:
    """Sample the augmentation parameters for images of `size`, given the (n,) `mean_luminance` of the images."""
    n = len(mean_luminance)
    amplitudes = np.array([config.brightness, config.contrast, config.saturation])
    factors = 1 + amplitudes * rng.uniform(-1, 1, (n, 3))
    alphas = config.lighting * rng.standard_normal((n, 3))
    matrix, offset = compute_color_transform(factors, alphas, mean_luminance)
    flip = rng.random(n) < config.flip
    corner, erase_size = _sample_erase_boxes(rng.random(n) < config.erase, np.array(size), rng)
    shift = rng.integers(-config.pad, config.pad, (n, 2), endpoint=True)
    integer_arrays = (array.astype(np.int32) for array in (flip, shift, corner, erase_size))
    return Augmentation(matrix.astype(np.float32), offset.astype(np.float32), *integer_arrays)


def compute_color_transform(factors: np.ndarray, alphas: np.ndarray, luminance: np.ndarray) -> tuple[np.ndarray, ...]:
    """Combine photometric distortion and AlexNet's lighting noise into one matrix and one offset per image.

    `factors` holds (n, 3) brightness, contrast and saturation, which commute because nothing is clipped in between.
    `alphas` holds (n, 3) weights of the principal color components.
    """
    brightness, contrast, saturation = factors.T[..., None]
    saturation_matrix = saturation[..., None] * np.eye(3) + (1 - saturation[..., None]) * LUMA
    lighting = 255 * (alphas * EIGENVALUES) @ EIGENVECTORS.T
    offset = brightness * (1 - contrast) * luminance[:, None] + lighting
    return (brightness * contrast)[..., None] * saturation_matrix, offset


def _sample_erase_boxes(mask: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    n = len(mask)
    area = rng.uniform(*ERASE_AREA, (n, ERASE_ATTEMPTS)) * size.prod()
    aspect = np.exp(rng.uniform(np.log(ERASE_ASPECT[0]), np.log(ERASE_ASPECT[1]), (n, ERASE_ATTEMPTS)))
    candidates = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=-1)))
    fits = (candidates < size).all(-1)
    erase_size = candidates[np.arange(n), fits.argmax(1)] * (mask & fits.any(1))[:, None]
    return np.floor(rng.random((n, 2)) * (size - erase_size + 1)), erase_size
