"""One picture in the many forms that TIFF allows, written here from its specification and without Pillow."""

import struct
import zlib
from itertools import product

import numpy as np
import pytest

from fedcore_clients.pictures import pixels
from fedcore_clients.pictures.pixels import Shape, Unreadable

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 8, 3))
GREY = COLOUR[..., :1]
OPAQUE = np.full_like(GREY, 255)
# The photometric interpretation, the extra samples, the stored channels and the picture.
COLOURS = {
    "black is zero": (1, (), GREY, GREY),
    "white is zero": (0, (), 255 - GREY, GREY),
    "grey and alpha": (1, (2,), np.dstack([GREY, OPAQUE]), GREY),
    "rgb": (2, (), COLOUR, COLOUR),
    "rgb and alpha": (2, (2,), np.dstack([COLOUR, OPAQUE]), COLOUR),
    "premultiplied": (2, (1,), np.dstack([COLOUR, OPAQUE]), COLOUR),
    "rgb and a spare": (2, (0,), np.dstack([COLOUR, GREY]), COLOUR),
    "cmyk": (5, (), np.dstack([255 - COLOUR, 0 * GREY]), COLOUR),
}
# The type, and the values that stand for the two ends of the range.
SAMPLES = {
    "8": ("u1", 0, 255),
    "16": ("u2", 0, 65535),
    "8 in 16": ("u2", 0, 255),
    "12 in 16": ("u2", 0, 4095),
    "14 in 16": ("u2", 0, 16383),
    "32": ("u4", 0, 2**32 - 1),
    "signed 8": ("i1", -128, 127),
    "signed 8, from zero": ("i1", 0, 127),
    "signed 16": ("i2", -32768, 32767),
    "signed 16, from zero": ("i2", 0, 32767),
    "signed 32": ("i4", -(2**31), 2**31 - 1),
    "float": ("f4", 0, 1),
    "double": ("f8", 0, 1),
}


def tiff(values, photometric, planar=False, packed=False, order="<", more=None, strip=None):
    height, width, channels = values.shape
    values = values.astype(values.dtype.newbyteorder(order))
    strips = [strip] if strip else [each.tobytes() for each in (values.transpose(2, 0, 1) if planar else [values])]
    strips = [zlib.compress(each) if packed else each for each in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if packed else 1],
        262: [] if photometric is None else [photometric],
        273: np.cumsum([8, *map(len, strips[:-1])]).tolist(),
        277: [channels],
        278: [height],
        279: list(map(len, strips)),
        284: [1 + planar],
        339: [1 + "uif".index(values.dtype.kind)] * channels,
    } | (more or {})
    body, entries = b"".join(strips), []
    body += bytes(len(body) % 2)
    for tag, numbers in sorted(tags.items()):
        field = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries += [struct.pack(f"{order}HHI4s", tag, 3, len(numbers), field)] if numbers else []
    header = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def stored(channels, samples):
    kind, low, high = SAMPLES[samples]
    values = low + channels / 255 * (high - low)
    return (values if kind[0] == "f" else np.rint(values)).astype(kind)


def error_in(folder, contents, picture):
    """The largest difference from the picture, of 255."""
    (folder / "image").write_bytes(contents)
    read = pixels.read(folder / "image", Shape(3, *picture.shape[:2]))[0]
    return np.abs(read.transpose(1, 2, 0) - picture).max()


@pytest.mark.parametrize("colours", COLOURS)
def test_every_form_gives_the_picture_or_a_refusal(tmp_path, colours):
    photometric, extras, channels, picture = COLOURS[colours]
    errors = {}
    for samples, *form in product(SAMPLES, (False, True), (False, True), "<>"):
        contents = tiff(stored(channels, samples), photometric, *form, more={338: extras})
        try:
            errors[samples, *form] = error_in(tmp_path, contents, picture)
        except Unreadable:
            continue
    assert ("8", False, False, "<") in errors
    assert not {form: error for form, error in errors.items() if error > 1}


@pytest.mark.parametrize(
    ("colours", "samples", "form"),
    [
        ("white is zero", "16", {}),
        ("white is zero", "float", {}),
        ("black is zero", "16", {"order": ">", "packed": True}),
        ("black is zero", "12 in 16", {"more": {281: [4095]}}),
        ("white is zero", "14 in 16", {"more": {281: [16383]}}),
        ("rgb", "8", {"planar": True}),
        ("rgb", "16", {}),
        ("rgb", "16", {"planar": True, "packed": True}),
    ],
)
def test_the_usual_forms_give_the_picture(tmp_path, colours, samples, form):
    photometric, _, channels, picture = COLOURS[colours]
    assert error_in(tmp_path, tiff(stored(channels, samples), photometric, **form), picture) <= 1


def test_twelve_bits_packed_tightly_give_the_picture(tmp_path):
    values = stored(GREY, "12 in 16")
    strip = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    assert error_in(tmp_path, tiff(values, 1, more={258: [12]}, strip=strip), GREY) <= 1


def png(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")


def ppm(values):
    height, width, channels = values.shape
    return f"P{5 if channels == 1 else 6} {width} {height} 65535\n".encode() + values.astype(">u2").tobytes()


@pytest.mark.parametrize(
    ("write", "colours"),
    [
        *product([png], ["black is zero", "grey and alpha", "rgb", "rgb and alpha"]),
        (ppm, "black is zero"),
        (ppm, "rgb"),
    ],
)
def test_other_formats_of_16_bits_give_the_picture_unless_they_use_fewer(tmp_path, write, colours):
    *_, channels, picture = COLOURS[colours]
    assert error_in(tmp_path, write(stored(channels, "16")), picture) <= 1
    with pytest.raises(Unreadable, match="at most 14 of its 16 bits"):
        error_in(tmp_path, write(stored(channels, "12 in 16")), picture)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (tiff(stored(GREY, "signed 8"), 1), "signed values"),
        (tiff(stored(COLOUR, "16"), 2, planar=True), "plane of its own"),
        (tiff(stored(GREY, "8"), None), "black or white"),
        (tiff(stored(COLOUR, "8"), 6), "colours of a kind"),
        (tiff(stored(COLOUR, "8"), 8), "colours of a kind"),
        (tiff(stored(GREY, "8"), 3, more={320: [*range(256)] * 3}), "palette of 8 bits"),
    ],
    ids=["signed", "planar", "no interpretation", "ycbcr", "lab", "palette"],
)
def test_a_refusal_names_its_cause(tmp_path, contents, cause):
    with pytest.raises(Unreadable, match=cause):
        error_in(tmp_path, contents, GREY)
