"""Generates synthetic pedestrian images in the Market-1501 layout, for the demo and the tests."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from reid_dist.data.datasets.layouts import MARKET_DIRECTORIES

_WIDTH, _HEIGHT = 64, 128


def draw_dataset(root: Path, identities: int = 100, cameras: int = 4, shots: int = 3, seed: int = 0) -> None:
    """Write `identities` training and `identities` test identities to `root`, with `shots` images per camera.

    Cameras differ in background, tint and blur, so that raw colors match poorly across cameras.
    """
    rng = np.random.default_rng(seed)
    camera_styles = [(rng.integers(40, 216, 3), rng.uniform(0.8, 1.2, 3), rng.uniform(0, 1)) for _ in range(cameras)]
    for directory in MARKET_DIRECTORIES.values():
        (root / directory).mkdir(parents=True, exist_ok=True)
    for identity in range(1, 2 * identities + 1):
        colors, attributes = rng.integers(0, 256, (5, 3)), rng.random(4)
        for camera, (background, tint, blur) in enumerate(camera_styles, start=1):
            for shot in range(shots):
                image = _draw_background(background, rng)
                _draw_person(image, colors, attributes, rng)
                pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(blur))) * tint * rng.uniform(0.8, 1.2)
                pixels = (pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8)
                split = "train" if identity <= identities else "gallery" if shot else "query"
                name = f"{identity:04d}_c{camera}s1_{shot:06d}_00.jpg"
                Image.fromarray(pixels).save(root / MARKET_DIRECTORIES[split] / name, quality=90)


def _draw_background(background: np.ndarray, rng: np.random.Generator) -> Image.Image:
    patches = (background + rng.normal(0, 35, (6, 3, 3))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(patches).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)


def _draw_person(image: Image.Image, colors: np.ndarray, attributes: np.ndarray, rng: np.random.Generator) -> None:
    shirt, stripe, trousers, bag, hair = (tuple(color.tolist()) for color in colors)
    body_width, stripe_sample, shorts_sample, bag_sample = attributes
    skin = (205, 165, 135)
    draw = ImageDraw.Draw(image)
    center, top, scale = _WIDTH / 2 + rng.uniform(-6, 6), rng.uniform(1, 10), rng.uniform(0.85, 1.0)
    direction, stride = rng.choice([-1, 1]), rng.uniform(3, 13)
    half_width = 10 + 5 * body_width
    trouser_length = 0.5 if shorts_sample < 0.3 else 1.0

    def map_point(x: float, y: float) -> tuple[float, float]:
        return center + direction * x * scale, top + y * scale

    def draw_box(left: float, upper: float, right: float, lower: float, color: tuple[int, ...]) -> None:
        draw.polygon(list(map(map_point, (left, right, right, left), (upper, upper, lower, lower))), color)

    for leg in -1, 1:
        hip = map_point(6 * leg, 62)
        draw.line([hip, map_point(stride * leg, 116)], skin, 8)
        draw.line([hip, map_point((6 + (stride - 6) * trouser_length) * leg, 62 + 54 * trouser_length)], trousers, 11)
        draw.line([map_point(half_width * leg, 24), map_point((half_width + rng.uniform(0, 8)) * leg, 60)], shirt, 6)
    draw_box(-half_width, 21, half_width, 64, shirt)
    if stripe_sample < 0.5:
        for y in 28, 41, 54:
            draw_box(-half_width, y, half_width, y + 5, stripe)
    if bag_sample < 0.4:
        draw_box(half_width - 4, 44, half_width + 10, 68, bag)
    draw.circle(map_point(0, 9), 9 * scale, hair)
    draw.circle(map_point(1, 13), 7 * scale, skin)
