"""Atomic file replacement."""

import os
import shutil
from pathlib import Path


def write_atomically(file: Path, content: bytes, *, fsync: bool = False) -> None:
    """Replace `file` with `content`, keeping its mode. Readers see the old or the new content."""
    temp_path = file.with_name(f".nightgate-{os.urandom(8).hex()}")
    try:
        with temp_path.open("wb") as stream:
            if file.exists():
                shutil.copymode(file, temp_path)  # restrict access before writing secrets
            stream.write(content)
            if fsync:
                stream.flush()
                os.fsync(stream.fileno())
        temp_path.replace(file)
    finally:
        temp_path.unlink(missing_ok=True)
