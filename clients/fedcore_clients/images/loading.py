"""Turns a client's images into examples, as the owner's schema says or, in a simulation, as they are found."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedcore.api import Data, InputError
from fedcore_clients.pictures import folders, idx
from fedcore_clients.pictures.folders import Picture
from fedcore_clients.pictures.pixels import Bytes, Shape
from fedcore_clients.pictures.walking import printable
from fedcore_clients.schemas.images import ImagesSchema, Patient
from fedcore_clients.tables.spelling import count_of

_TRIED = 100


def as_found(path: Path, classes: Sequence[str], shape: Shape, patient: Patient | None) -> Data:
    file, notes = idx.find(path)
    if file:
        return _from_idx(file, classes, shape, notes, private=False)
    pictures, notes = folders.pictures_in(path)
    if patient is None and (doubt := folders.unlike_patients(pictures)):
        raise InputError(
            f"{path}: {doubt}.\n"
            'Under [app], add patient = "folder" if each is one patient, or patient = "image" if each image is one.'
        )
    grouped = patient != "image" and any(picture.subfolder for picture in pictures)
    return _from_folders(path, pictures, classes, shape, notes, grouped, private=False)


def by_schema(path: Path, classes: Sequence[str], shape: Shape, schema: ImagesSchema, private: bool) -> Data:
    """With `private`, whether an image is used, and its unit, depend on that image alone."""
    if schema.layout == "idx":
        file, notes = idx.require(path)
        return _from_idx(file, classes, shape, notes, private)
    pictures, notes = folders.pictures_in(path, lenient=private)
    if unexpected := [picture.file for picture in pictures if not _is_expected(picture, schema)]:
        reason = 'in a subfolder of its class, though the schema has layout = "flat"'
        if not private:
            raise InputError(f"{unexpected[0]}: is {reason}.\nMove it up, or draft the schema again.")
        notes += folders.left_out(path, unexpected, reason)
    expected = [picture for picture in pictures if _is_expected(picture, schema)]
    return _from_folders(path, expected, classes, shape, notes, schema.groups_examples(), private)


def usable_share(path: Path, classes: Sequence[str], shape: Shape, schema: ImagesSchema) -> float:
    """Every image's class is looked up, but only an evenly spread sample is decoded."""
    if schema.layout == "idx":
        known = idx.targets(idx.require(path)[0], classes, lenient=True) >= 0
        return float(known.mean()) if len(known) else 0.0
    files, _ = folders.images_in(path, lenient=True)
    pictures, _ = folders.pictures_in(path, lenient=True)
    placed = [picture.file for picture in folders.targets(pictures, classes) if _is_expected(picture, schema)]
    if not placed:
        return 0.0
    tried = [placed[place] for place in np.unique(np.linspace(0, len(placed) - 1, _TRIED).round().astype(int))]
    return len(placed) / len(files) * len(folders.read_all(path, tried, shape, lenient=True).images) / len(tried)


def _is_expected(picture: Picture, schema: ImagesSchema) -> bool:
    return schema.layout == "nested" or picture.subfolder is None


def _from_folders(
    folder: Path,
    pictures: Sequence[Picture],
    classes: Sequence[str],
    shape: Shape,
    notes: list[str],
    grouped: bool,
    private: bool,
) -> Data:
    targets = folders.targets(pictures, classes)
    strays = [picture for picture in pictures if picture not in targets]
    if strays and not private:
        first, *others = dict.fromkeys(printable(picture.label) for picture in strays)
        more = f", nor are {len(others)} more" if others else ""
        agreed = ", ".join(classes[:20]) + (", …" if len(classes) > 20 else "")
        raise InputError(
            f'{folder}: the folder "{first}" is not one of the job\'s classes ({agreed}){more}.\n'
            "Rename it, move it away, or add it to app.classes."
        )
    notes = notes + folders.left_out(folder, [picture.file for picture in strays], "in none of the job's classes")
    images, digests, remarks = folders.read_all(folder, [picture.file for picture in targets], shape, lenient=private)
    used = [picture for picture in targets if picture.file in digests]
    examples = _examples(images, [targets[picture] for picture in used])
    if grouped:
        return Data(examples, units=[picture.unit for picture in used], notes=notes + remarks)
    return Data(examples, keys=list(digests.values()), notes=notes + remarks)


def _from_idx(file: Path, classes: Sequence[str], shape: Shape, notes: list[str], private: bool) -> Data:
    targets, stored = idx.targets(file, classes, lenient=private), idx.stored(file)
    if not (known := targets >= 0).all():
        notes = [*notes, f"{file}: left out {count_of(int((~known).sum()), 'image')} in none of the job's classes."]
        targets, stored = targets[known], stored[known]
    keys = [hashlib.blake2b(image.data, digest_size=16).digest() for image in stored]
    images = idx.fitted(stored, shape, None if private else file)
    return Data(_examples(images, targets.tolist()), keys=keys, notes=notes)


def _examples(images: Bytes, targets: list[int]) -> TensorDataset:
    return TensorDataset(torch.from_numpy(images), torch.tensor(targets, dtype=torch.int64))
