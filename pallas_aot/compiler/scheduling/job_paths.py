"""The paths of `build --dump-ir` and `verify --save-failures`: KERNEL/TARGET/SIGNATURE under the user's directory."""

import hashlib
import re
from pathlib import Path

from pallas_aot.compiler.protocol import Job
from pallas_aot.payloads.signatures import Signature

_MAX_NAME_LENGTH = 80


def get_job_path(root: Path, job: Job) -> Path:
    """Return the absolute path under `root` for the output of `job`. Each kernel, target and signature has its own."""
    target_name = str(job.target).replace("/", "-")
    return root.absolute().joinpath(*map(_to_file_name, (job.kernel, target_name, str(Signature.from_key(job.key)))))


def _to_file_name(text: str) -> str:
    """Return `text` if it is a safe file name, and otherwise its safe characters followed by a digest of `text`."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.-")[:_MAX_NAME_LENGTH]
    if name and name == text:
        return name
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{name}-{digest}" if name else digest
