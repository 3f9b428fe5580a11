"""The selection of signatures by the `--signature` option of `inspect` and `verify`."""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.formatting import escape_control_characters, quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.registry.traversal import SignatureRow


class _NumberedSignature(NamedTuple):
    """A kernel's signature, with its text and its number among the signatures of that kernel, counting from 1."""

    kernel: str
    key: str
    number: int
    text: str


def select_signatures(rows: Sequence[SignatureRow], selector: str | None) -> list[SignatureRow]:
    """Return the rows whose signature has the number or the text `selector`, or else contains it. None selects all.

    Raises:
        UsageError: No signature matches.
    """
    if selector is None:
        return list(rows)
    signatures = _number_signatures(rows)
    matches = [signature for signature in signatures if selector in (str(signature.number), signature.text)]
    if not matches:
        compact_selector = selector.replace(" ", "")
        matches = [signature for signature in signatures if compact_selector in signature.text.replace(" ", "")]
    if not matches:
        raise UsageError(
            f"No signature matches {escape_control_characters(selector)}:\n{format_numbered_signatures(rows, rows)}"
        )
    selected_keys = {(signature.kernel, signature.key) for signature in matches}
    return [row for row in rows if (row.kernel, row.key) in selected_keys]


def format_numbered_signatures(rows: Sequence[SignatureRow], listed_rows: Sequence[SignatureRow]) -> str:
    """Return a line for each signature of `listed_rows`, with the number that it has among `rows`."""
    listed_keys = {(row.kernel, row.key) for row in listed_rows}
    has_several_kernels = len({row.kernel for row in rows}) > 1
    lines = []
    for signature in _number_signatures(rows):
        if (signature.kernel, signature.key) in listed_keys:
            prefix = f"  {quote_name(signature.kernel)}" if has_several_kernels else ""
            lines.append(f"{prefix}  {signature.number}  {signature.text}")
    return "\n".join(lines)


def _number_signatures(rows: Sequence[SignatureRow]) -> list[_NumberedSignature]:
    keys_by_kernel: dict[str, dict[str, None]] = {}
    for row in rows:
        keys_by_kernel.setdefault(row.kernel, {})[row.key] = None
    return [
        _NumberedSignature(kernel, key, number, str(Signature.from_key(key)))
        for kernel, keys in keys_by_kernel.items()
        for number, key in enumerate(keys, 1)
    ]
