"""Generated credentials, stored in files that only their owner can read."""

import secrets
from pathlib import Path

from nightgate.core.errors import UsageError

OWNER_ONLY = 0o600


class SecretPermissionError(UsageError):
    """Other users have access to a secret file."""


def read_or_create_secret(file: Path, prefix: str = "") -> str:
    """Return the secret in `file`, generating one that starts with `prefix` if it has none.

    The caller holds a lock that excludes other writers of `file`.
    """
    if not file.exists():
        file.touch(OWNER_ONLY)
    if file.stat().st_mode & 0o077:
        raise SecretPermissionError(f"Other users can read {file}. Delete it to generate another.")
    if not (secret := file.read_text(encoding="utf-8-sig", errors="replace").strip()):
        secret = prefix + secrets.token_urlsafe(32)
        file.write_text(f"{secret}\n")
    return secret
