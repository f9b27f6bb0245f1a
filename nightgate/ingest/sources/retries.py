"""Retries for source operations, and redaction of secrets in their errors."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

from nightgate.core.errors import Fault, NightgateError

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (0.5, 2.0, 5.0)


class FetchError(Fault):
    """Every attempt to fetch an export failed."""


def call_with_retries[T](
    operation: Callable[[], T], description: str, secrets: Iterable[str] = ()
) -> T:
    """Return the result of `operation`, or raise `FetchError` after the last retry."""
    delays = iter(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return operation()
        except NightgateError:
            raise
        except Exception as error:  # drivers share no base exception class
            if (delay := next(delays, None)) is None:
                cause = redact_secrets(str(error) or type(error).__name__, secrets)
                # Do not chain `error`: its message may contain secrets.
                raise FetchError(f"Could not fetch {description}: {cause}") from None
        logger.debug("Retrying %s in %g s", description, delay)
        time.sleep(delay)


def redact_secrets(message: str, secrets: Iterable[str]) -> str:
    forms = {form for s in secrets if s for form in (s, unquote(s), quote(s, safe=""))}
    for secret in sorted(forms, key=len, reverse=True):
        message = message.replace(secret, "***")
    return " ".join(re.sub(r"(?<=://)[^\s/]*@", "", message).split())


def find_secrets(url: str, options: Mapping[str, object]) -> Iterator[str]:
    yield from re.findall(r"://[^:/]*:(.+)@", url)
    yield from re.findall(r"://.*?\?(.+)", url)
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from find_secrets("", value)
        elif re.search("key|secret|token|pass|cred|auth|connection", name, re.IGNORECASE):
            yield str(value)
