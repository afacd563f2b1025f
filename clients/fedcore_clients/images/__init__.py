"""The client app for images: folders of pictures or IDX files, with no code to write."""

from fedcore_clients.images.app import Images

__all__ = ["Images"]
