"""What a TIFF's tags say of its values. Pillow heeds only some, and returns another picture for the rest."""

from PIL import TiffImagePlugin as tags
from PIL.TiffImagePlugin import TiffImageFile

_WHITE_IS_ZERO, _PALETTE, _INKS, _YCBCR = 0, 3, 5, 6
_SIGNED, _PLANAR, _PLAIN_ALPHA = 2, 2, 2
_MAX_SAMPLE_VALUE, _INK_SET = 281, 332
_WHITES = [2**bits - 1 for bits in range(9, 16)]


def bits(image: TiffImageFile) -> int:
    return int(image.tag_v2.get(tags.BITSPERSAMPLE, (1,))[0])


def stated_white(image: TiffImageFile) -> int | None:
    """The largest value of a grey image that says that it uses 9 to 15 bits."""
    stated = (2 ** bits(image) - 1, *image.tag_v2.get(_MAX_SAMPLE_VALUE, ()))
    return next((int(white) for white in stated if white in _WHITES), None)


def is_negative(image: TiffImageFile) -> bool:
    """Pillow turns such an image round only if it has 8 bits or fewer."""
    return bool(image.tag_v2.get(tags.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO)


def obstacle(image: TiffImageFile) -> str | None:
    """Why the picture cannot be had, if it cannot."""
    tag, depth = image.tag_v2.get, bits(image)
    colours, is_packed = tag(tags.PHOTOMETRIC_INTERPRETATION), tag(tags.COMPRESSION, 1) != 1
    if colours is None and depth > 1:
        return "does not say whether zero is black or white."
    if image.mode == "LAB" or (colours == _INKS and tag(_INK_SET, 1) != 1) or (colours == _YCBCR and not is_packed):
        return "has colours of a kind that is not read."
    if colours == _PALETTE and 0 < max(tag(tags.COLORMAP, ())) < 256:
        return "has a palette of 8 bits, where TIFF has 16."
    # Pillow itself saves whole numbers as signed ones of 32 bits.
    if _SIGNED in tag(tags.SAMPLEFORMAT, ()) and depth < 32:
        return "has signed values, so its brightness is unknown."
    if depth == 32 and is_packed and image.tag_v2.prefix == tags.MM:
        return "is compressed, with big-endian values of 32 bits, which are not read."
    if tag(tags.PLANAR_CONFIGURATION) == _PLANAR and not _are_planes_read(image, depth, is_packed):
        return "keeps each channel in a plane of its own, in a form that is not read."
    return None


def _are_planes_read(image: TiffImageFile, depth: int, is_packed: bool) -> bool:
    """Compressed planes go to libtiff. Pillow takes any others for plain bytes."""
    tag = image.tag_v2.get
    if tag(tags.EXTRASAMPLES, ()) not in ((), (_PLAIN_ALPHA,)) or image.mode in ("LA", "PA"):
        return False
    is_plain = depth == 8 and tag(tags.FILLORDER, 1) == 1 and not is_negative(image)
    return is_packed or is_plain
