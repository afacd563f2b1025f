"""Made-up images: a bright bar, across for one class and down for the other."""

import gzip
import struct

import numpy as np
from PIL import Image


def bars(count, seed=0, side=16):
    random = np.random.default_rng(seed)
    images, labels = random.integers(0, 60, (count, side, side), dtype=np.uint8), np.arange(count) % 2
    for image, label in zip(images, labels, strict=True):
        start = random.integers(side - 4)
        (image.T if label else image)[start : start + 4] = 255
    return images, labels.astype(np.uint8)


def idx_bytes(values):
    return bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()


def write_idx(folder, images, labels, part="train", ending=""):
    pack = gzip.compress if ending else bytes
    (folder / f"{part}-labels-idx1-ubyte{ending}").write_bytes(pack(idx_bytes(labels)))
    (path := folder / f"{part}-images-idx3-ubyte{ending}").write_bytes(pack(idx_bytes(images)))
    return path


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_folder(folder, count=4, seed=0):
    for number, (image, label) in enumerate(zip(*bars(count, seed), strict=True)):
        save(folder / ("across", "down")[label] / f"{number:03}.png", image)
    return folder
