"""Tells a file's format from its first bytes, since names mislead.

General detectors do not know Parquet, SAS or Stata, and take a table whose first column is BMI for a bitmap.
"""

import re
from enum import Enum


class Format(Enum):
    ZIP = rb"PK\x03\x04", "a zip archive or an office document"
    GZIP = rb"\x1f\x8b", "compressed"
    PARQUET = rb"PAR1[\x00-\x1f]", "a Parquet file"
    SAS = rb"\x00{12}\xc2\xea\x81\x60", "a SAS file"
    SAS_TRANSPORT = rb"HEADER RECORD\*{7}LIB", "a SAS transport file"
    SAS_CPORT = rb"\*\*COMPRESSED\*\*", "a SAS CPORT file, which only SAS can read"
    SPSS = rb"\$FL[23]", "an SPSS file"
    STATA = rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01", "a Stata file"
    OLE = rb"\xd0\xcf\x11\xe0", "an old or password-protected office document"
    PDF = rb"%PDF-", "a PDF"
    RTF = rb"\{\\rtf", "rich text"
    SQLITE = rb"SQLite format 3\x00", "a database"
    LFS = rb"version https://git-lfs", "a Git LFS pointer"
    MARKUP = rb"<\?xml|<!DOCTYPE|<html", "XML or a web page"
    TEXT = rb"", "text"

    def __init__(self, start: bytes, description: str) -> None:
        self.start, self.description = re.compile(start), description

    @classmethod
    def of(cls, raw: bytes) -> "Format":
        return next(kind for kind in cls if kind.start.match(raw))
