"""Validates a target, and selects the options with which each JAX release lowers for it."""

import contextlib
import re

from packaging.version import InvalidVersion, Version

from pallas_aot.compiler.toolchain.releases import (
    JAX_RELEASES,
    TOOLCHAINS,
    UPGRADES,
    LoweringOptions,
    Toolchain,
    Upgrade,
    parse_version,
)
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import join_with_and, quote_name
from pallas_aot.payloads.targets import CPU, Target

TORCH_XLA_PINS = {"2.8": "0.0.17", "2.9": "0.0.21"}
# The oldest libtpu that is known to support each recent chip.
_OLDEST_LIBTPU_BY_CHIP = {
    "v7x": "0.0.42",
    "v8i": "0.0.46",
    "v8t": "0.0.46",
}
# The oldest JAX for each of these chips. An older JAX would lower with the tile size of another chip.
_OLDEST_JAX_BY_CHIP = {"v8i": "0.11.1", "v8t": "0.11.1"}


def get_pinned_libtpu(torch_xla: str) -> str:
    """Return the libtpu version that a torch_xla release pins. Raise ValueError for an unknown release."""
    release = re.fullmatch(r"(\d+\.\d+)(\.\d+)?", torch_xla.strip())
    if not release or release[1] not in TORCH_XLA_PINS:
        raise ValueError(
            f"Unknown torch_xla release {torch_xla!r}. The known releases are {join_with_and(TORCH_XLA_PINS)}. "
            "For another release, write `libtpu:` with the version that `pip show libtpu` prints."
        )
    return TORCH_XLA_PINS[release[1]]


def make_target(chip: str, libtpu: str) -> Target:
    """Return the target for `chip` and `libtpu`. Raise ValueError if the version is invalid or too old for the chip."""
    try:
        target = Target(chip, str(Version(libtpu)))
    except InvalidVersion:
        raise ValueError(f"Invalid libtpu version {quote_name(libtpu)}. Expected a version such as 0.0.21.") from None
    oldest_libtpu = _OLDEST_LIBTPU_BY_CHIP.get(chip, "0")
    if Version(get_toolchain(target).libtpu) < Version(oldest_libtpu):
        raise ValueError(f"libtpu {target.libtpu} is not known to support {chip}. Use libtpu {oldest_libtpu} or later.")
    return target


def get_toolchain(target: Target) -> Toolchain:
    """Return the newest row of TOOLCHAINS that is not newer than the target's libtpu. Raise ValueError if none is."""
    version = Version(target.libtpu)
    # The old libtpu-nightly package had the versions 0.1.devYYYYMMDD, which sort after every real release.
    is_legacy_nightly = version.release == (0, 1) and version.is_devrelease
    rows = [row for row in TOOLCHAINS if Version(row.libtpu) <= version and not is_legacy_nightly]
    if not rows:
        raise ValueError(
            f"libtpu {version} is older than {TOOLCHAINS[0].libtpu}, the oldest supported release. Use a later libtpu."
        )
    return rows[-1]


def list_lowering_options(target: Target) -> tuple[LoweringOptions, ...]:
    """Return the options of each JAX release that can build for `target`.

    If the target has no libtpu version, each release lowers for its native libtpu.
    """
    target_toolchain = get_toolchain(target) if target.libtpu else TOOLCHAINS[-1]
    # If no supported JAX release depends on the target's libtpu, that libtpu is too old for the downgrade pass, but the
    # oldest supported JAX can lower for it directly.
    if not target_toolchain.jax:
        return (
            LoweringOptions(JAX_RELEASES[0], target_toolchain.libtpu, target_toolchain.mosaic, target_toolchain.as_of),
        )
    options = []
    for native_toolchain in TOOLCHAINS:
        row = min(native_toolchain, target_toolchain, key=TOOLCHAINS.index)
        needs_downgrade = row != native_toolchain
        as_exported = needs_downgrade or native_toolchain.as_exported
        upgrades = _list_upgrades(native_toolchain, target_toolchain) if target.libtpu else ()
        options += [
            LoweringOptions(jax, row.libtpu, row.mosaic, row.as_of, as_exported, needs_downgrade, upgrades)
            for jax in native_toolchain.jax
        ]
    return tuple(option for option in options if _is_chip_supported(option.jax, target.chip))


def _is_chip_supported(jax: str, chip: str) -> bool:
    return parse_version(jax) >= parse_version(_OLDEST_JAX_BY_CHIP.get(chip, "0"))


def _list_upgrades(source: Toolchain, target: Toolchain) -> tuple[Upgrade, ...]:
    """Return the rewrites that a payload from the JAX of `source` needs for the libtpu of `target`."""
    source_version, target_version = parse_version(source.libtpu), parse_version(target.libtpu)
    return tuple(name for name, libtpu in UPGRADES.items() if source_version < parse_version(libtpu) <= target_version)


def get_lowering_options(jax: str, target: Target) -> LoweringOptions:
    """Return the options with which the release `jax` lowers for `target`.

    Raises:
        MissingDependencyError: The release cannot build for the target, or is not in TOOLCHAINS. An unknown release is
            unsafe because JAX adds operations without changing the Mosaic version.
    """
    options_by_jax = {options.jax: options for options in list_lowering_options(target)}
    if jax in options_by_jax:
        return options_by_jax[jax]
    newest = list(options_by_jax)[-1]
    if jax not in JAX_RELEASES:
        relation = "newer than" if Version(jax) > Version(JAX_RELEASES[-1]) else "not among"
        cause = f"jax {jax} is {relation} the supported releases, {JAX_RELEASES[0]} to {JAX_RELEASES[-1]}"
    elif not _is_chip_supported(jax, target.chip):
        cause = f"jax {jax} does not support the chip {target.chip}, which needs jax {_OLDEST_JAX_BY_CHIP[target.chip]}"
    else:
        oldest_libtpu = next(toolchain.libtpu for toolchain in TOOLCHAINS if toolchain.jax)
        cause = (
            f"jax {jax} cannot build for {target}: payloads can be downgraded only to libtpu {oldest_libtpu} or later"
        )
    raise MissingDependencyError(
        f"{cause}.\n"
        f"The newest JAX release that can build for {target if target.libtpu else CPU} is {newest}. Add\n"
        f"  builder: [jax=={newest}]\n"
        "to the manifest, or pass an interpreter that has this release to --python."
    )


def check_jax(target: Target, jax: str, jaxlib: str) -> None:
    """Raise MissingDependencyError unless `jax` can build for `target` and `jaxlib` has the same version."""
    get_lowering_options(jax, target)
    if jaxlib != jax:
        raise MissingDependencyError(
            f"The builder has jax {jax} with jaxlib {jaxlib}. Install jaxlib=={jax} in the builder."
        )


# Modules for torch_tpu have the newest StableHLO version that jax 0.7.1 writes. torch_tpu 0.3 reads up to 1.24.
STABLEHLO_VERSION = "1.13.0"
OLDEST_LIBTPU_BY_TORCH_TPU = {"0.3": "0.0.50"}  # The oldest libtpu that each torch_tpu release accepts.
_TORCH_TPU_CHIPS = "v5e", "v5p", "v6e", "v7x", "v8i", "v8t"
NEWEST_TORCH_TPU = "0.3"
SUGGESTED_LIBTPU = "0.0.53"  # The libtpu version that `pallas-aot init` suggests for torch_tpu.


def check_torch_tpu_chip(chip: str) -> None:
    """Raise ValueError if torch_tpu does not support `chip`."""
    if chip not in _TORCH_TPU_CHIPS:
        raise ValueError(f"torch_tpu does not support the chip {chip}. It supports {join_with_and(_TORCH_TPU_CHIPS)}.")


def check_torch_tpu(torch_tpu: str, libtpu: str | None) -> None:
    """Raise ValueError if the torch_tpu release is unknown, or if `libtpu` is missing or too old for it."""
    release = re.fullmatch(r"(\d+\.\d+)(\.\d+)?", torch_tpu.strip())
    if not release or release[1] not in OLDEST_LIBTPU_BY_TORCH_TPU:
        raise ValueError(
            f"Unknown torch_tpu release {torch_tpu!r}. Supported releases: {join_with_and(OLDEST_LIBTPU_BY_TORCH_TPU)}."
        )
    if libtpu is None:
        raise ValueError("torch_tpu pins no libtpu. Add `libtpu:` to this target, as `pip show libtpu` prints it.")
    oldest = OLDEST_LIBTPU_BY_TORCH_TPU[release[1]]
    with contextlib.suppress(InvalidVersion):  # An invalid `libtpu` is ignored here, since `make_target` rejects it.
        if Version(libtpu) < Version(oldest):
            raise ValueError(f"torch_tpu {release[1]} needs libtpu {oldest} or later, not {Version(libtpu)}.")
