"""gRPC ignores an option that it does not know, and its errors are known only by their text."""

import mmap
import re
from pathlib import Path

from grpc._cython import cygrpc

from fedcore.network import channels

ERRORS = ["CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed", "last error: "]


def test_the_installed_grpc_knows_every_option_that_is_set_and_every_error_that_is_read():
    options = set(re.findall(r'"(grpc\.[\w.]+)"', Path(channels.__file__).read_text(encoding="utf-8")))
    assert options >= dict(channels.server_settings(3)).keys()
    with Path(cygrpc.__file__).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        assert [name for name in [*options, *ERRORS] if library.find(name.encode()) < 0] == []
