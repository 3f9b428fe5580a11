"""The names of a registry's files."""

from pallas_aot.payloads.blobs import BlobRef, is_digest

HEAD_FILE = "CURRENT"
BLOB_DIRECTORY = "blobs"
EXTERNAL_MANIFEST_MARKER = ".distant-manifests"  # Exists if `gc` cannot find the lockfile of some manifest.
TEMPORARY_PREFIX = ".pallas-aot-tmp-"
WRITER_LOCK_FILE = ".writer"
# Git must not convert the line endings of blobs, or track the writer lock and temporary files.
GIT_FILES = {".gitattributes": "* -text\n", ".gitignore": f"{WRITER_LOCK_FILE}\n{TEMPORARY_PREFIX}*\n"}


def get_blob_name(ref: BlobRef) -> str:
    """Return the path of the blob `ref`, relative to the registry."""
    return f"{BLOB_DIRECTORY}/{ref.digest}"


def is_blob_name(name: str) -> bool:
    """Return whether the relative path `name` has the form `blobs/<digest>`."""
    directory, _, digest = name.partition("/")
    return directory == BLOB_DIRECTORY and is_digest(digest)


def is_temporary_name(name: str) -> bool:
    """Return whether the relative path `name` is the temporary file of an unfinished write."""
    return name.removeprefix(BLOB_DIRECTORY + "/").startswith(TEMPORARY_PREFIX)
