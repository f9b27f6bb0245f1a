"""Labels: the form in which a profile stores values, so that private ones cannot be read back."""

import re
from hashlib import blake2s

MAX_LABEL_LENGTH = 80
PRIVATE_MARKER = "\0"
DIGEST_BYTES = 3  # Short, so that many values share each digest.
PLACEHOLDER_PATTERN = re.compile(
    r"(?i)\W*(0+|-1|-?9{3,}(\.9+)?|n/?a|nan|-?inf|null|nil|none|unknown|undefined|missing|default|"
    r"tbd|error|x{3,})?\W*"
)


def to_label(value: str, is_private: bool) -> str:
    """Return `value`, or if `is_private` a placeholder flag and digests of its two forms."""
    if not is_private:
        return value[:MAX_LABEL_LENGTH].lstrip(PRIVATE_MARKER)
    normalized = f"{is_placeholder(value):d}{_hash_text(normalize_label(value))}"
    return f"{PRIVATE_MARKER}{normalized}{PRIVATE_MARKER}{_hash_text(value)}"


def is_private_label(label: str) -> bool:
    return label.startswith(PRIVATE_MARKER)


def normalize_label(label: str) -> str:
    """Remove case, whitespace and punctuation from `label`."""
    if is_private_label(label):
        return label.rpartition(PRIVATE_MARKER)[0]
    return "".join(filter(str.isalnum, label.casefold())) or label


def is_placeholder(label: str) -> bool:
    """Return whether `label` is a common substitute for a missing value, such as 0 or N/A."""
    if is_private_label(label):
        return label[1] == "1"
    return bool(PLACEHOLDER_PATTERN.fullmatch(label))


def quote_label(label: str) -> str:
    if is_private_label(label):
        return "a private value"
    return f"`{label}`" if label.isprintable() and label == label.strip() else repr(label)


def _hash_text(text: str) -> str:
    return blake2s(text.encode(), digest_size=DIGEST_BYTES).hexdigest()
