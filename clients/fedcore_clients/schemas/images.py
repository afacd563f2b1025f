"""The schema of a folder of images, or of IDX files."""

from fedcore.api import Schema


class ImagesSchema(Schema):
    kind: str = "images"
