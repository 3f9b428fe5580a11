"""The table of libtpu releases, each with the JAX releases that depend on it.

docs/contributing/evidence.md gives the evidence for each row. Workers import this module too.
"""

import re
from typing import Literal, NamedTuple


class Toolchain(NamedTuple):
    """A libtpu release, and the settings with which JAX lowers for it.

    Attributes:
        libtpu: The oldest libtpu version that this row applies to.
        jax: The JAX releases whose native libtpu this is.
        mosaic: The Mosaic serialization version of the payloads.
        as_exported: Whether to lower in the forward-compatible mode of `jax.export`.
        as_of: The libtpu build date that is reported to JAX.
        older_proxy_jaxlib: The proxy jaxlib, if it is not the first release in `jax`.
    """

    libtpu: str
    jax: tuple[str, ...]
    mosaic: int
    # Up to 0.11.0, JAX selects operations by libtpu's build date, which is unreliable: 0.0.21 was built after
    # Mosaic version 8, but reads only version 7. So those releases lower as `jax.export` does, for older builds too.
    as_exported: bool = False
    as_of: tuple[int, int, int] = (2025, 8, 13)
    older_proxy_jaxlib: str | None = None

    @property
    def proxy_jaxlib(self) -> str:
        """The jaxlib version with which `verify` parses payloads in place of this libtpu."""
        return self.older_proxy_jaxlib or self.jax[0]

    @property
    def is_newer_than_proxy(self) -> bool:
        """Whether this libtpu is newer than the jaxlib that `verify` parses with, and so may accept more payloads."""
        return bool(self.jax and self.older_proxy_jaxlib)


TOOLCHAINS = (
    Toolchain("0.0.17", (), 4, as_of=(2025, 6, 12), older_proxy_jaxlib="0.6.2"),
    Toolchain("0.0.21", ("0.7.1",), 7, older_proxy_jaxlib="0.7.0"),
    Toolchain("0.0.23", ("0.7.2",), 7, as_exported=True),
    Toolchain("0.0.24", ("0.8.0",), 7, as_exported=True),
    Toolchain("0.0.30", ("0.8.1",), 8, as_exported=True),
    Toolchain("0.0.32", ("0.8.2", "0.8.3"), 8, as_exported=True),
    Toolchain("0.0.34", ("0.9.0", "0.9.0.1"), 8, as_exported=True),
    Toolchain("0.0.35", ("0.9.1",), 9, as_exported=True),
    Toolchain("0.0.37", ("0.9.2",), 9, as_exported=True),
    Toolchain("0.0.40", ("0.10.0",), 9, as_exported=True),
    Toolchain("0.0.41", ("0.10.1",), 11, as_exported=True),
    Toolchain("0.0.42", ("0.10.2",), 11, as_exported=True),
    Toolchain("0.0.44", ("0.11.0",), 13, as_exported=True),
    Toolchain("0.0.46", ("0.11.1",), 15),
    Toolchain("0.0.48", ("0.11.2",), 17),
    Toolchain("0.0.50", ("0.12.0", "0.12.0.1"), 18),
    Toolchain("0.0.53", ("0.12.1",), 20),
    Toolchain("0.0.55", ("0.12.2",), 22),
)
JAX_RELEASES = tuple(jax for toolchain in TOOLCHAINS for jax in toolchain.jax)

Upgrade = Literal[
    "strided layouts are removed",
    "vector.transpose becomes tpu.transpose",
    "output_memory_colors becomes output_memory_space_colors",
    "the entry function gets tpu.core_type",
]
# The rewrites of an older JAX's payloads, each with the first libtpu whose own JAX writes only the new form.
UPGRADES: dict[Upgrade, str] = {
    "strided layouts are removed": "0.0.34",
    "vector.transpose becomes tpu.transpose": "0.0.35",
    "output_memory_colors becomes output_memory_space_colors": "0.0.35",
    "the entry function gets tpu.core_type": "0.0.40",
}
# The minor versions of Python 3 for which jaxlib has wheels, from each listed release on. The newest comes first.
_PYTHON_MINOR_VERSIONS = (
    ((0, 11, 1), range(12, 16)),
    ((0, 11), range(12, 15)),
    ((0, 7, 1), range(11, 15)),
    ((0, 7), range(11, 14)),
    ((), range(10, 14)),
)


def parse_version(version: str) -> tuple[int, ...]:
    """Return the integers in `version`, for comparison. Pre-release suffixes get no special treatment."""
    return tuple(map(int, re.findall(r"\d+", version)))


def get_python_minor_versions(jax: str) -> range:
    """Return the minor versions of Python 3 for which this jaxlib release has wheels."""
    release = parse_version(jax)
    return next(versions for first_release, versions in _PYTHON_MINOR_VERSIONS if release >= first_release)


def get_undeclared_requirements(jax: str) -> list[str]:
    """Return the packages that this JAX release's Pallas imports but does not declare as dependencies."""
    return ["absl-py"] if jax == "0.9.2" else []


class LoweringOptions(NamedTuple):
    """The settings with which one JAX release lowers for one libtpu.

    Attributes:
        jax: The JAX release.
        libtpu: The version to lower for: the older of the target's libtpu and JAX's native libtpu.
        mosaic: The Mosaic serialization version of the payloads.
        as_of: The libtpu build date that is reported to JAX.
        as_exported: Whether to lower in the forward-compatible mode of `jax.export`.
        downgrades: Whether the target's libtpu is older than JAX's native libtpu, so that payloads are downgraded.
        upgrades: The rewrites that are needed because the target's libtpu is newer than JAX's native libtpu.
    """

    jax: str
    libtpu: str
    mosaic: int
    as_of: tuple[int, int, int]
    as_exported: bool = False
    downgrades: bool = False
    upgrades: tuple[Upgrade, ...] = ()
