"""The schema of a folder of images, or of IDX files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedcore.api import InputError, Schema
from fedcore_clients.pictures import folders, idx
from fedcore_clients.pictures.walking import printable
from fedcore_clients.schemas.bounds import rounded_bound
from fedcore_clients.tables.spelling import listing

Patient = Literal["folder", "image"]

_TEXT = """\
# "nested": images lie at any depth in their class's folder. "flat": only those directly in it are read.
# "idx": they are in IDX files.
layout = "{layout}"

# What ε protects. "folder": each folder in a class's folder is one patient, and so are folders of one name in
# several classes. "image": each image is protected alone, so a patient with several is less protected.
patient = "{patient}"

# A round number, at least that of your images. It decides whether a job's images fit in memory, so that the true
# number stays private.
most_images = {most_images}
"""


class ImagesSchema(Schema):
    kind: str = "images"
    layout: Literal["nested", "flat", "idx"] = Field(
        "nested", description="Images lie at any depth in their class's folder, directly in it, or in IDX files."
    )
    patient: Patient = Field(
        "folder", description="For `nested`: whether each folder in a class's folder is one patient, or each image."
    )
    most_images: int = Field(10_000, ge=1, description="A public upper bound on the number of images.")

    @classmethod
    def recognises(cls, path: Path) -> bool:
        try:
            if file := idx.find(path)[0]:
                return bool(idx.shape_of(file))
            # A project's folder may hold some pictures too.
            return not (path / "pyproject.toml").exists() and folders.holds_mostly_pictures(path)
        except (InputError, OSError):
            return False

    @classmethod
    def draft(cls, path: Path, given: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
        if "reading" in given:
            raise InputError(f"{path}: images have no encoding.\nLeave out --encoding.")
        if given.get("patient", "folder") not in ("folder", "image"):
            raise InputError(
                f'{path}: images have no columns, so "{given["patient"]}" cannot name the patient.\n'
                "Use --patient folder if each folder in a class's folder is one patient, or else --patient image."
            )
        file, notes = idx.find(path)
        pictures = [] if file else folders.pictures_in(path, lenient=True)[0]
        if not (file or pictures):
            raise InputError(f"{path}: has no images in classes.\nPut them in a subfolder for each, as in cat/1.jpg.")
        nested = "patient" in given or any(picture.subfolder for picture in pictures)
        layout = "idx" if file else "nested" if nested else "flat"
        found = {
            "layout": layout,
            "patient": "folder" if given.get("layout", layout) == "nested" else "image",
            "most_images": rounded_bound(idx.count(file) if file else len(pictures)),
        }
        schema = cls.model_validate(found | dict(given))
        if schema.patient == "folder" and schema.layout != "nested":
            raise InputError(f'{path}: layout "{schema.layout}" has no folders for patients.\nUse --patient image.')
        if pictures:
            notes.append(f"The classes' folders are {listing(sorted({printable(each.label) for each in pictures}))}.")
        if not schema.groups_examples():
            notes.append("ε protects each image alone. If a patient has several, put them in CLASS/PATIENT/ folders.")
        elif "patient" not in given and (doubt := folders.unlike_patients(pictures)):
            notes.append(f"{path}: {doubt}. Each is protected as one patient; if they are not, use --patient image.")
        else:
            notes.append("Each folder in a class's folder is one patient. An image outside one is protected alone.")
        return _TEXT.format_map(schema.model_dump()), notes

    def check(self, path: Path) -> None:
        if self.layout == "idx":
            file = idx.require(path)[0]
            idx.labels(file)
            count = len(idx.stored(file))
        else:
            count = len(folders.pictures_in(path, lenient=True)[0])
        if count > self.most_images:
            raise InputError(
                f"{path}: has more than the {self.most_images:,} images that its schema allows.\n"
                f"In the schema, set most_images = {rounded_bound(count)}."
            )

    def unit(self) -> str:
        return "patient's folder" if self.groups_examples() else "image"

    def groups_examples(self) -> bool:
        return self.layout == "nested" and self.patient == "folder"
