"""The versions of CANN, the vendor's toolkit, and of its driver."""

import contextlib
import os
import re
from pathlib import Path

HOME_VARIABLE = "ASCEND_HOME_PATH"
# There is no driver. A real number would switch on what only a driver can do, such as verl's IPC.
DRIVER_VERSION = "0.0.0"


def installed_version() -> str | None:
    """Of the toolkit in ASCEND_HOME_PATH, which may be the user's own."""
    if home := os.environ.get(HOME_VARIABLE):
        with contextlib.suppress(OSError):
            for folder in ("*-linux", ".", "*/*-linux"):
                for file in sorted(Path(home).glob(f"{folder}/ascend_*_install.info")):
                    if found := re.search(r"(?m)^version=(\S+)", file.read_text(errors="replace")):
                        return found[1]
    return None
