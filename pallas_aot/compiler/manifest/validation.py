"""Validates YAML mappings against the models in `schema.py`, and caches which documents are valid.

Importing pydantic would add about half to the time of a small unchanged build, so only a document that has not been
validated before imports it. Validation produces only diagnostics. The loader takes every value from the YAML nodes, so
the cache stores no part of a manifest.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pallas_aot.compiler.cache.storage import compute_cache_key
from pallas_aot.compiler.manifest.yaml_parser import Diagnostic, YamlMapping, YamlNode, read_document
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.formatting import escape_control_characters, find_closest_match, format_suggestion, quote_name
from pallas_aot.registry.stores import CacheStore

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

ModelName = Literal["ManifestFile", "TpuTarget", "KernelEntry", "SignatureEntry", "Range", "TunedEntry"]
# Replacements, applied in order, that turn the phrases of pydantic's errors into YAML terms for a message of the form
# "Expected ...".
_PHRASE_REPLACEMENTS = {
    "a valid dictionary": "a mapping",
    "a valid integer": "an integer",
    "a valid ": "a ",
    "greater than or equal to": "at least",
}


class ValidationCache:
    """A reader of one manifest's files, which marks a document as validated if the same content was valid before.

    An entry is an empty file. Its name is a digest of pallas-aot's source code, of the parsed document and of the
    documents read before it: the manifest determines which entries of the recorded file are validated.
    """

    def __init__(self) -> None:
        self._store = CacheStore()
        self._key = ""
        self._missing_keys: list[str] = []

    def read_document(self, path: Path, diagnostics: list[Diagnostic]) -> YamlNode:
        """Parse the YAML file `path`, and set `is_validated` on its root if the cache has an entry for it."""
        root = read_document(path, diagnostics)
        self._key = compute_cache_key("valid-manifests", self._key, path.name, json.dumps(root.value))
        with contextlib.suppress(OSError):
            self._store.read_file(self._key, 0)
            return root._replace(is_validated=True)
        self._missing_keys.append(self._key)
        return root

    def save_as_valid(self) -> None:
        """Add an entry for each document that was read. Call this only if loading them gave no diagnostics."""
        with contextlib.suppress(RegistryError):  # A failed write only causes a later cache miss.
            for key in self._missing_keys:
                self._store.write_file(key, b"")


def validate_mapping(model_name: ModelName, node: YamlNode, *, ignored_prefixes: tuple[str, ...] = ()) -> bool:
    """Report every violation of the model `model_name` on `node`, and return whether the known keys are valid.

    Keys that start with one of `ignored_prefixes` are skipped.
    """
    if node.is_validated:
        return True
    from pydantic import ValidationError

    from pallas_aot.compiler.manifest import schema

    model = getattr(schema, model_name)
    keys = [field.alias or name for name, field in model.model_fields.items()]
    if not isinstance(node.value, YamlMapping):
        node.report_error(f"Expected a mapping with keys among {', '.join(keys)}, got {node.describe_value()}.")
        return False
    for name, child in list(node.iter_entries()):
        if name not in keys and not name.startswith(ignored_prefixes):
            child.report_error(f"Unknown key {quote_name(name)}. {format_suggestion(name, keys)}", at_key=True)
            # Continue as if the key were spelled correctly, so that it causes no further errors.
            if intended_key := find_closest_match(name, [key for key in keys if key not in node.value]):
                node.value.copy_entry(intended_key, node.value, name)
    try:
        model.model_validate({name: value for name, value in node.value.items() if name in keys})
    except ValidationError as error:
        errors_by_key: dict[str, list[ErrorDetails]] = {}
        for details in error.errors():
            errors_by_key.setdefault(str(details["loc"][0]), []).append(details)
        for key, errors in errors_by_key.items():
            _report_invalid_key(node, key, errors)
        return False
    return True


def _report_invalid_key(node: YamlNode, key: str, errors: list["ErrorDetails"]) -> None:
    """Report pydantic's `errors` for one key of the mapping `node`. A union has an error for each of its members."""
    if errors[0]["type"] == "missing":
        node.report_error(f"The required key {key} is missing. Add it.", at_key=True)
        return
    child = node.get_child(key)
    item_indices = {part for error in errors for part in error["loc"] if isinstance(part, int)}
    if not item_indices:
        child.report_error(f"Invalid value for {key}: {child.describe_value()}. Expected {_join_expected(errors)}.")
    for index in item_indices:
        item = child.get_child(index)
        expected = _join_expected(error for error in errors if index in error["loc"])
        item.report_error(f"Invalid item in {key}: {item.describe_value()}. Expected {expected}.")


def _join_expected(errors: Iterable["ErrorDetails"]) -> str:
    """Return what pydantic's `errors` require, in YAML's terms, such as "a list or a string"."""
    text = " or ".join(dict.fromkeys(error["msg"].removeprefix("Input should be ") for error in errors))
    for phrase, replacement in _PHRASE_REPLACEMENTS.items():
        text = text.replace(phrase, replacement)
    return escape_control_characters(text)
