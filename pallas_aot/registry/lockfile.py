"""The listing in `kernels.lock`: its format, its parser, and the comparison of two listings."""

import re
from typing import Literal, NamedTuple

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.registry.pointers import RevisionPointer
from pallas_aot.registry.revisions import Revision

_SHORT_DIGEST_LENGTH = 16
_NO_DEPS_SUFFIX = " --no-deps"
_ABSENT = "-"  # The placeholder for a Mosaic version or a check that does not exist.
_SECTION_PATTERN = (
    r"kernel (?P<kernel>.+) on (?P<target>\S+) jax=(?P<jax>\S+) mosaic=(?P<mosaic>\S+) parameters=(?P<parameters>\S+)"
    r"(?: stablehlo=(?P<stablehlo>\S+))?"
)
_SIGNATURE_PATTERN = r"  (?P<signature>.+)  (?P<artifact>\S+) (?P<check>\S+)"


class SignatureDigests(NamedTuple):
    """The truncated digests on one signature's line of a lockfile.

    Attributes:
        artifact: The digest of the `Artifact` record.
        check: The digest of the `Check` record, or None if the signature has none.
    """

    artifact: str
    check: str | None


class LockfileSection(NamedTuple):
    """The listing of one kernel on one target. Digests are truncated, since only the revision's digest pins content.

    Attributes:
        jax: The JAX version.
        mosaic: The Mosaic serialization version, or "-".
        parameters: The digest of the function's parameters.
        signatures: The digests of each signature, by its text.
        stablehlo: The StableHLO version, if the programs have StableHLO modules.
    """

    jax: str
    mosaic: str
    parameters: str
    signatures: dict[str, SignatureDigests]
    stablehlo: str | None = None


# The sections of a lockfile, keyed by quoted kernel name and target.
LockfileListing = dict[tuple[str, str], LockfileSection]


class BuilderRequirement(NamedTuple):
    """One item of a manifest's `builder`.

    Attributes:
        requirement: The requirement specifier.
        no_deps: Whether the package is installed without its dependencies.
    """

    requirement: str
    no_deps: bool


class LocalPin(NamedTuple):
    """The pin of a wheel or a project directory in a manifest's `builder`.

    Attributes:
        path: The path relative to the manifest, which starts with a dot.
        digest: The SHA-256 digest of the wheel, or of the files and requirements of the project's wheel.
    """

    path: str
    digest: str


class LockedEnvironment(NamedTuple):
    """A manifest's `builder`, resolved to exact package versions.

    Attributes:
        requirements: The requirements that were resolved.
        min_python_minor: The oldest minor version of Python 3 that the resolution supports.
        versions: Each package as `name==version`, optionally with an environment marker.
        local_pins: The digests of local wheels and project directories.
    """

    requirements: tuple[BuilderRequirement, ...]
    min_python_minor: int
    versions: tuple[str, ...]
    local_pins: tuple[LocalPin, ...] = ()

    def format_lines(self) -> list[str]:
        """Return the `builder` lines of the lockfile."""
        requirement_lines = [
            f"builder asks {item.requirement}{_NO_DEPS_SUFFIX if item.no_deps else ''}" for item in self.requirements
        ]
        version_lines = [f"builder has {pin}" for pin in self.versions]
        local_lines = [f"builder local sha256:{pin.digest} {pin.path}" for pin in self.local_pins]
        return [*requirement_lines, f"builder needs python 3.{self.min_python_minor}", *version_lines, *local_lines]


def parse_locked_environment(lockfile: RevisionPointer) -> LockedEnvironment | None:
    """Parse the `builder` lines of a lockfile, or return None if it has none."""
    if not (python_match := re.search(r"^builder needs python 3\.(\d+)$", lockfile.body, re.MULTILINE)):
        return None
    requirement_matches = re.findall(rf"^builder asks (.+?)({_NO_DEPS_SUFFIX})?$", lockfile.body, re.MULTILINE)
    versions = re.findall(r"^builder has (\w[\w.-]*==[\w.+!]+(?: ; [^@/\n]+)?)$", lockfile.body, re.MULTILINE)
    local_matches = re.findall(r"^builder local sha256:([0-9a-f]{64}) (.+)$", lockfile.body, re.MULTILINE)
    requirements = tuple(BuilderRequirement(text, bool(no_deps)) for text, no_deps in requirement_matches)
    return LockedEnvironment(
        requirements,
        int(python_match[1]),
        tuple(versions),
        tuple(LocalPin(path, digest) for digest, path in local_matches),
    )


def make_listing(revision: Revision) -> LockfileListing:
    """Return the listing of every kernel and target in `revision`."""
    listing = {}
    text_by_key: dict[str, str] = {}
    for target in revision.targets:
        for kernel in revision.tables[target]:
            table = revision.read_table(target, kernel)
            parameters_digest = BlobRef.from_content(encode_json(table.header.parameters)).digest[:_SHORT_DIGEST_LENGTH]
            signatures = {}
            for key, (artifact, check) in table.parse_entries().items():
                text_by_key[key] = text_by_key.get(key) or str(Signature.from_key(key))
                signatures[text_by_key[key]] = SignatureDigests(
                    artifact.digest[:_SHORT_DIGEST_LENGTH],
                    check.digest[:_SHORT_DIGEST_LENGTH] if check else None,
                )
            listing[quote_name(kernel), str(target)] = LockfileSection(
                table.header.jax,
                str(table.header.mosaic or _ABSENT),
                parameters_digest,
                signatures,
                table.header.stablehlo,
            )
    return listing


def make_lockfile(revision: Revision, environment: LockedEnvironment | None = None) -> RevisionPointer:
    """Return the lockfile that pins `revision` and, if it is passed, the builder's locked environment."""
    lines = ["", *environment.format_lines()] if environment else []
    for (kernel, target), section in sorted(make_listing(revision).items()):
        attributes = f"jax={section.jax} mosaic={section.mosaic} parameters={section.parameters}"
        if section.stablehlo:
            attributes += f" stablehlo={section.stablehlo}"
        lines += ["", f"kernel {kernel} on {target} {attributes}"]
        for text, digests in sorted(section.signatures.items()):
            lines.append(f"  {text}  {digests.artifact} {digests.check or _ABSENT}")
    return RevisionPointer(revision.ref, "\n".join([*lines, "", ""]), revision.format)


def parse_listing(lockfile: RevisionPointer) -> LockfileListing:
    """Parse the kernel sections of a lockfile, ignoring unrecognized lines."""
    listing = {}
    signatures: dict[str, SignatureDigests] = {}
    for line in lockfile.body.split("\n"):
        if match := re.fullmatch(_SECTION_PATTERN, line):
            signatures = {}
            listing[match["kernel"], match["target"]] = LockfileSection(
                match["jax"], match["mosaic"], match["parameters"], signatures, match["stablehlo"]
            )
        elif match := re.fullmatch(_SIGNATURE_PATTERN, line):
            check = None if match["check"] == _ABSENT else match["check"]
            signatures[match["signature"]] = SignatureDigests(match["artifact"], check)
    return listing


class ListingChange(NamedTuple):
    """One difference between two lockfile listings.

    Attributes:
        kind: Whether the kernel or signature was added, removed or changed.
        kernel: The kernel name, quoted as in the lockfile.
        target: The target name.
        signature: The signature text, or empty if the change applies to the entire kernel.
        reason: A description of what changed, for display.
        is_artifact_changed: Whether the signature is in both listings, with different artifacts.
    """

    kind: Literal["added", "removed", "changed"]
    kernel: str
    target: str
    signature: str
    reason: str = ""
    is_artifact_changed: bool = False

    def __str__(self) -> str:
        if not self.signature:
            return f"{self.kind} {self.kernel} on {self.target}: {self.reason}"
        subject = self.reason or "signature"
        return f"{self.kind} {subject} of {self.kernel} on {self.target}: {self.signature}"


def diff_listings(old: LockfileListing, new: LockfileListing) -> list[ListingChange]:
    """Return the differences from `old` to `new`, sorted by kernel and target."""
    changes = []
    empty_section = LockfileSection("", "", "", {})
    for key in sorted(old.keys() | new.keys()):
        kernel, target = key
        before = old.get(key, empty_section)
        after = new.get(key, empty_section)
        if key in old and key in new:
            for reason in _describe_header_changes(before, after):
                changes.append(ListingChange("changed", kernel, target, "", reason))
        elif not before.signatures and not after.signatures:
            changes.append(ListingChange("added" if key in new else "removed", kernel, target, "", "no signatures"))
        changes += _diff_signatures(kernel, target, before, after)
    return changes


def _describe_header_changes(before: LockfileSection, after: LockfileSection) -> list[str]:
    """Return a description of each difference between two sections, other than in their signatures."""
    reasons = []
    if before.jax != after.jax:
        reasons.append(f"JAX version {before.jax} -> {after.jax}")
    if before.mosaic != after.mosaic:
        reasons.append(f"Mosaic version {before.mosaic} -> {after.mosaic}")
    if before.stablehlo != after.stablehlo:
        reasons.append(f"StableHLO for torch_tpu {before.stablehlo or 'none'} -> {after.stablehlo or 'none'}")
    if before.parameters != after.parameters:
        reasons.append("the function's parameters or defaults")
    return reasons


def _diff_signatures(kernel: str, target: str, before: LockfileSection, after: LockfileSection) -> list[ListingChange]:
    changes = []
    for signature in sorted(before.signatures.keys() | after.signatures.keys()):
        old_digests = before.signatures.get(signature)
        new_digests = after.signatures.get(signature)
        if old_digests is None or new_digests is None:
            changes.append(ListingChange("added" if new_digests else "removed", kernel, target, signature))
        elif old_digests.artifact != new_digests.artifact:
            # An artifact's digest covers all its modules, so it also changes when StableHLO is added or removed.
            reason = "payload" if before.stablehlo == after.stablehlo else "modules"
            changes.append(ListingChange("changed", kernel, target, signature, reason, is_artifact_changed=True))
        elif old_digests.check != new_digests.check:
            changes.append(ListingChange("changed", kernel, target, signature, "reference or sample"))
    return changes
