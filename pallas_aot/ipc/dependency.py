"""The identity of one input of a trace. Workers, the build cache and the build server's clients all exchange it."""

from typing import Literal, NamedTuple, cast, get_args

DependencyKind = Literal[
    "read", "exists", "link", "list", "packages", "size", "inode", "stat", "lstat", "access", "untracked"
]
_KINDS = frozenset(get_args(DependencyKind))


class Dependency(NamedTuple):
    """One property of a path that a trace observed. Its serialized form is `kind:path`, or `access.MODE:path`.

    Attributes:
        kind: The property:
            "read": The file's content.
            "exists": The file type, after following symbolic links.
            "link": The target of a symbolic link, or the file type of any other path.
            "list": The names and file types of the directory's entries.
            "packages": The names of the packages that are installed in the directory.
            "size": The file's size.
            "inode": The file's device and inode numbers.
            "stat", "lstat": The metadata that the `os` function of that name returns.
            "access": The result of `os.access` for `access_mode`.
            "untracked": An input that has no fingerprint, such as a subprocess.
        path: The path. For the kind "untracked", a description of the input.
        access_mode: The `mode` argument of `os.access` for the kind "access", and otherwise None.
    """

    kind: DependencyKind
    path: str
    access_mode: int | None = None

    def __str__(self) -> str:
        if self.access_mode is None:
            return f"{self.kind}:{self.path}"
        return f"{self.kind}.{self.access_mode:d}:{self.path}"

    @classmethod
    def parse(cls, text: str) -> "Dependency":
        """Parse the text that `str` returns. Raise ValueError for any other text."""
        prefix, colon, path = text.partition(":")
        kind, dot, access_mode = prefix.partition(".")
        if not colon or kind not in _KINDS or bool(dot) != (kind == "access"):
            raise ValueError(f"Invalid dependency {text!r}. Expected KIND:PATH or access.MODE:PATH.")
        return cls(cast(DependencyKind, kind), path, int(access_mode) if dot else None)
