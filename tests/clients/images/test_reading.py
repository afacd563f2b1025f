import gzip
import os
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedcore.api import InputError
from fedcore_clients.images import Images
from tests.clients.images.samples import bars, idx_bytes, save, write_folder, write_idx

FASHION = Path("/usr/share/datasets/fashion-mnist")
APP = Images(classes=["across", "down"], size=16, channels=1)
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def read_one(folder, name, image, app=APP, **options):
    save(folder / "down" / name, image, **options)
    data = app.load(folder)
    return data.examples[0][0].numpy(), data.notes


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(RAMP)),
        ("LOUD.BMP", Image.fromarray(RAMP)),
        ("colour.tiff", Image.fromarray(RAMP).convert("RGB")),
        ("opaque.png", Image.fromarray(RAMP).convert("RGBA")),
        ("palette.gif", Image.fromarray(RAMP).convert("P")),
        ("press.tif", Image.fromarray(RAMP).convert("CMYK")),
        ("deep.png", RAMP.astype(np.uint16) * 257),
        ("deep.tif", (RAMP.astype(np.uint16) * 257).astype(">u2")),
        ("deep.pgm", RAMP.astype(np.uint16) * 257),
        ("float.tif", RAMP / np.float32(255)),
    ],
)
def test_one_picture_gives_the_same_bytes_however_it_was_saved(tmp_path, name, image):
    pixels, notes = read_one(tmp_path, name, image)
    assert pixels.dtype == np.uint8 and np.array_equal(pixels[0], RAMP) and not notes


@pytest.mark.parametrize("name", ["photo.JPG", "photo.png", "photo.tif"])
def test_a_photograph_taken_sideways_is_turned_upright(tmp_path, name):
    upright, exif = RAMP.repeat(2, axis=0), Image.Exif()
    exif[0x0112] = 6  # "Turn it a quarter clockwise to view it."
    options = {"quality": 100} if "JPG" in name else {}
    save(tmp_path / "down" / name, np.rot90(upright), exif=exif, **options)
    app, _ = Images(classes=APP.classes).complete([tmp_path])
    assert app.size == (32, 16)
    assert np.abs(app.load(tmp_path).examples[0][0][0].numpy().astype(int) - upright).max() <= 2


def test_colours_keep_their_order_and_what_is_transparent_turns_white(tmp_path):
    image = Image.new("RGBA", (64, 32), (200, 100, 0, 255))
    image.paste((0, 0, 0, 0), (32, 0, 64, 32))
    pixels, _ = read_one(tmp_path, "logo.png", image, APP.model_copy(update={"channels": 3}))
    assert pixels.shape == (3, 16, 16)
    assert pixels[:, 0, 0].tolist() == [200, 100, 0] and pixels[:, 0, -1].tolist() == [255, 255, 255]


def test_very_dark_floats_and_extra_frames_are_pointed_out(tmp_path):
    assert "darkest" in read_one(tmp_path / "a", "scan.tif", RAMP / np.float32(255 * 16))[1][0]
    pixels, notes = read_one(tmp_path / "b", "stack.tif", RAMP, save_all=True, append_images=[Image.new("L", (4, 4))])
    assert np.array_equal(pixels[0], RAMP) and "first of several frames" in notes[0]


def test_clutter_is_passed_over_and_other_files_are_counted(tmp_path):
    write_folder(tmp_path)
    for name in (".DS_Store", "down/._001.png", "down/Thumbs.db", "__MACOSX/down/1.png", "down/new.HEIC", "list.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5")
    save(tmp_path / "loose.png", RAMP)
    save(tmp_path / "down" / "2024" / "nested.png", RAMP)
    data = APP.load(tmp_path)
    assert data.examples.tensors[1].tolist() == [0, 0, 1, 1, 1]
    assert "left out 2 files" in data.notes[0] and "1 file in no class's folder, such as loose.png" in data.notes[1]


def test_a_class_is_found_whatever_its_case_or_accents_and_may_be_absent(tmp_path):
    save(tmp_path / unicodedata.normalize("NFD", "CAFÉ") / "1.png", RAMP)
    app = Images(classes=["tea", "café"], size=16, channels=1)
    assert app.load(tmp_path).examples.tensors[1].tolist() == [1]


def claiming(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def test_every_bad_file_is_named_at_once_with_its_cause(tmp_path):
    sound = (write_folder(tmp_path) / "down" / "001.png").read_bytes()
    bad = {
        "cut.png": (sound[:150], "cut off"),
        "empty.jpg": (b"", "is empty"),
        "page.jpg": (b"<html>Not found</html>", "not an image"),
        "large.png": (claiming(sound, 10_000), "more than 80,000,000 pixels"),
        "bomb.png": (claiming(sound, 100_000), "more than 80,000,000 pixels"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / "down" / name).write_bytes(content)
    save(tmp_path / "down" / "signed.tif", RAMP - np.float32(100))
    with pytest.raises(InputError) as refusal:
        Images().complete([tmp_path])[0].load(tmp_path)
    lines = {Path(line.partition(": ")[0]).name: line for line in str(refusal.value).splitlines()}
    assert all(cause in lines[name] for name, (_, cause) in bad.items())
    assert "outside 0 to 1" in lines["signed.tif"]


def test_a_folder_of_the_wrong_form_is_refused_with_the_cure(tmp_path):
    save(write_folder(tmp_path / "extra") / "slanted" / "1.png", RAMP)
    with pytest.raises(InputError, match=r'"slanted" is not one of the job\'s classes \(across, down\)'):
        APP.load(tmp_path / "extra")
    with pytest.raises(InputError, match="subfolder for each"):
        APP.load(tmp_path / "extra" / "down")
    with pytest.raises(InputError, match="no such folder"):
        APP.load(tmp_path / "absent")
    write_folder(tmp_path / "set" / "train"), write_folder(tmp_path / "set" / "test")
    with pytest.raises(InputError, match="part of a split"):
        Images().complete([tmp_path / "set"])


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_a_link_that_loops_is_refused(tmp_path):
    (write_folder(tmp_path) / "down" / "up").symlink_to(tmp_path)
    with pytest.raises(InputError, match="same folder"):
        APP.load(tmp_path)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_idx_files_are_read_by_their_name_or_their_folder(tmp_path, ending):
    images, labels = bars(6)
    test = write_idx(tmp_path, images[4:], labels[4:], "t10k", ending)
    write_idx(tmp_path, images[:4], labels[:4], "train", ending)
    for path, rows in ((tmp_path, slice(4)), (test, slice(4, 6))):
        inputs, targets = APP.load(path).examples.tensors
        assert np.array_equal(inputs[:, 0], images[rows]) and np.array_equal(targets, labels[rows])
    assert Images(classes=[0, 1], size=32, channels=3).load(test).examples[0][0].shape == (3, 32, 32)


def test_idx_labels_that_start_at_one_are_matched_by_value(tmp_path):
    images, labels = bars(4)
    path = write_idx(tmp_path, images, labels * 9 + 1)
    app, _ = Images().complete([path])
    assert app.classes == ("1", "10") and app.load(path).examples.tensors[1].tolist() == [0, 1, 0, 1]
    with pytest.raises(InputError, match="the label 10 is not one of the job's classes"):
        APP.load(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[:-1], "cut off"),
        (lambda whole: whole[:6], "cut off"),
        (lambda whole: gzip.compress(whole)[:-20], "cut off"),
        (lambda whole: gzip.compress(whole + bytes(10**6)), "longer than its header"),
        (lambda whole: whole[:4] + b"\xff" * 12, "over 8 GiB"),
        (lambda whole: b"label,pixel1\n", "not an IDX file"),
        (lambda whole: idx_bytes(bars(3)[0]), "4 labels for 3 images"),
    ],
)
def test_a_damaged_idx_file_is_refused(tmp_path, damage, cause):
    path = write_idx(tmp_path, *bars(4))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        APP.load(path)


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_has_a_thousand_test_images_of_each_of_ten_classes():
    path = FASHION / "t10k-images-idx3-ubyte.gz"
    inputs, targets = Images().complete([path])[0].load(path).examples.tensors
    assert inputs.shape == (10_000, 1, 28, 28) and targets.bincount().tolist() == [1000] * 10


def test_classes_with_too_many_digits_for_a_label_go_by_their_place(tmp_path):
    path = write_idx(tmp_path, np.zeros((2, 16, 16), np.uint8), np.array([1, 0], np.uint8))
    data = Images(classes=["1", "9" * 5000], size=16, channels=1).load(path)
    assert data.examples.tensors[1].tolist() == [1, 0]
