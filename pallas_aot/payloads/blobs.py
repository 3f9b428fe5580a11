"""References to blobs, the immutable files that a registry is made of."""

import hashlib
from typing import NamedTuple

MAX_BLOB_SIZE = 2**30


class BlobRef(NamedTuple):
    """A content address of a blob.

    Attributes:
        digest: The SHA-256 digest of the content, in lowercase hexadecimal.
        size: The length of the content in bytes.
    """

    digest: str
    size: int

    def __str__(self) -> str:
        return f"{self.digest}:{self.size}"

    @classmethod
    def from_content(cls, data: bytes) -> "BlobRef":
        """Compute the reference of a blob that contains `data`."""
        return cls(hashlib.sha256(data).hexdigest(), len(data))

    @classmethod
    def parse(cls, text: str) -> "BlobRef":
        """Parse `<digest>:<size>`, or raise ValueError.

        The digest becomes a file name, so it may contain only hexadecimal digits.
        """
        digest, _, size = text.partition(":")
        if not is_digest(digest) or not 0 <= int(size) <= MAX_BLOB_SIZE:
            raise ValueError(f"Invalid blob reference {text!r}. Expected `<SHA-256 digest>:<size>`")
        return cls(digest, int(size))


def is_digest(text: str) -> bool:
    """Return whether `text` is a SHA-256 digest in lowercase hexadecimal."""
    return len(text) == 64 and not text.strip("0123456789abcdef")
