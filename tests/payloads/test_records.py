"""Serialization of the stored records."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from pallas_aot import DamagedRegistryError
from pallas_aot.payloads.artifacts import Artifact, Check, Gradient, MosaicCallList, Origin, Program, ResultContainer
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.mosaic_calls import BufferInfo, MosaicCall
from pallas_aot.payloads.parameters import Parameter
from pallas_aot.payloads.serialization import decode_json, encode_json, parse_registry_data
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.payloads.tables import Entry, RevisionRoot, Table, TableHeader
from pallas_aot.payloads.targets import CHIPS, CPU, Target
from pallas_aot.registry.lockfile import make_lockfile
from pallas_aot.registry.pointers import read_head, read_lockfile
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import open_store
from pallas_aot.registry.traversal import iter_signature_rows


def make_tuple_strategy(items):
    return st.lists(items, max_size=2).map(tuple)


def make_container_strategy(items):
    dicts = st.dictionaries(names | sizes, items, max_size=3)
    sequences = st.builds(ResultContainer, st.sampled_from(["tuple", "list"]), make_tuple_strategy(items), st.just(()))
    return sequences | dicts.map(lambda pairs: ResultContainer("dict", tuple(pairs.values()), tuple(pairs)))


names = st.text(max_size=4)
sizes = st.integers(0, 2**40)
refs = st.binary(max_size=8).map(BlobRef.from_content)
specs = st.builds(TensorSpec, st.sampled_from(list(DTYPES)), make_tuple_strategy(sizes))
calls = st.builds(
    MosaicCall,
    grid=make_tuple_strategy(st.none() | sizes),
    semantics=make_tuple_strategy(names),
    buffers=make_tuple_strategy(st.builds(BufferInfo)),
    aliases=make_tuple_strategy(st.tuples(sizes, sizes)),
    cost=st.none() | st.dictionaries(names, sizes | st.floats(), max_size=1),
)
programs = st.builds(
    Program,
    refs,
    make_tuple_strategy(calls).map(MosaicCallList.from_calls),
    st.none() | refs,
    make_tuple_strategy(specs),
    make_tuple_strategy(specs),
    st.none() | sizes,
)
gradients = st.builds(
    Gradient,
    programs,
    programs,
    make_tuple_strategy(sizes),
    make_tuple_strategy(sizes),
    make_tuple_strategy(specs),
    make_tuple_strategy(sizes),
)
results = st.recursive(st.none() | sizes, make_container_strategy, max_leaves=8)
artifacts = st.builds(
    Artifact, st.from_type(Origin), programs, make_tuple_strategy(specs), results, st.none() | gradients
)
checks = st.builds(Check, st.none() | artifacts, st.none() | programs, make_tuple_strategy(sizes))

dtypes = st.fixed_dictionaries({"dtype": st.sampled_from(list(DTYPES))})
statics = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | names | dtypes, st.lists, max_leaves=4)
kinds = st.sampled_from(["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"])
parameters = st.builds(Parameter, names, kinds, st.booleans(), st.just(False), st.none()) | st.builds(
    Parameter, names, kinds, st.just(True), st.just(True), statics
)
headers = st.builds(TableHeader, make_tuple_strategy(parameters))
entries = st.builds(Entry, refs, st.none() | refs)
targets = st.just(CPU) | st.builds(Target, st.sampled_from(list(CHIPS)), st.sampled_from(["0.0.21", "0.1.dev1+a"]))
tables = st.dictionaries(names, refs, max_size=1)
roots = st.builds(RevisionRoot, st.sampled_from([1, 2]), st.dictionaries(targets, tables, max_size=1))


@pytest.mark.parametrize(
    "records",
    [artifacts, checks, parameters, headers, entries, roots],
    ids=["artifact", "check", "parameter", "header", "entry", "root"],
)
@settings(max_examples=60)
@given(data=st.data())
def test_record_round_trips_through_json(records, data):
    record = data.draw(records)
    # Compare reprs: with `==`, a plain tuple equals a record, 1 equals True, and NaN differs from itself.
    assert repr(decode_json(type(record), encode_json(record))) == repr(record)


@given(header=headers, entries=st.dictionaries(st.text().map(json.dumps), entries), other=st.text())
def test_signature_table_finds_stored_keys_and_no_others(header, entries, other):
    table = Table(Table.from_entries(header, entries).data)
    assert repr(table.header) == repr(header)
    assert table.parse_entries() == entries == {key: table.find_entry(key) for key in entries}
    assert table.find_entry(json.dumps(other)) == entries.get(json.dumps(other))


@pytest.mark.parametrize("frozen", ["format-1", "format-2"])
def test_records_of_checked_in_registries_reencode_to_identical_bytes(frozen):
    store = open_store(ROOT / "tests" / frozen / "payloads")
    revision = open_revision(store)
    encoded_blobs = {revision.ref: encode_json(RevisionRoot.from_bytes(store.read_blob(revision.ref)))}
    modules = set()
    for row in iter_signature_rows(revision):
        table = revision.read_table(row.target, row.kernel)
        encoded_blobs[revision.tables[row.target][row.kernel]] = Table.from_entries(
            table.header, table.parse_entries()
        ).data
        for record_type, ref in zip((Artifact, Check), filter(None, row.entry)):
            record = decode_json(record_type, store.read_blob(ref))
            encoded_blobs[ref] = encode_json(record)
            modules.update(record.list_blobs())
            for program in record.get_programs().values() if record_type is Artifact else ():
                assert MosaicCallList.from_calls(program.calls) == program.calls
    assert encoded_blobs == {ref: store.read_blob(ref) for ref in encoded_blobs}
    assert {ref.digest for ref in [*encoded_blobs, *modules]} == set(os.listdir(store.path / "blobs"))


@pytest.mark.parametrize("frozen", ["format-1", "format-2"])
def test_checked_in_head_and_lockfile_reencode_to_identical_bytes(frozen):
    store = open_store(ROOT / "tests" / frozen / "payloads")
    revision = open_revision(store)
    assert read_head(store).to_bytes() == (store.path / "CURRENT").read_bytes()
    lockfile_path = ROOT / "tests" / frozen / "kernels.lock"
    assert read_lockfile(lockfile_path).to_bytes() == make_lockfile(revision).to_bytes() == lockfile_path.read_bytes()


@pytest.mark.parametrize(
    "change",
    [{"origin": "elsewhere"}, {"result": "0"}, {"result": ["set", []]}, {"outputs": {}}, {"call": None}],
    ids=str,
)
def test_artifact_with_invalid_field_is_reported_as_corrupt(change):
    valid_json = encode_json(
        Artifact("mosaic", Program(BlobRef.from_content(b""), MosaicCallList.from_calls([])), (), None)
    )
    with pytest.raises(DamagedRegistryError, match="It was not written by pallas-aot"):
        parse_registry_data(
            lambda data: decode_json(Artifact, data), encode_json(json.loads(valid_json) | change), "It"
        )


@given(st.lists(calls, max_size=2))
@settings(max_examples=60)
def test_mosaic_call_list_round_trips_through_json(calls):
    assert repr(list(decode_json(MosaicCallList, encode_json(MosaicCallList.from_calls(calls))))) == repr(calls)


def test_invalid_mosaic_call_is_reported_as_corrupt():
    with pytest.raises(DamagedRegistryError, match="Mosaic call was not written by pallas-aot"):
        list(decode_json(MosaicCallList, '[{"name": 1}]'))


@pytest.mark.parametrize("name", ["cpu v6e", "cpu\nchecksum", "\x1b[2J"])
def test_root_rejects_target_with_whitespace_or_control_character(name):
    with pytest.raises(ValueError, match="Invalid target name"):
        RevisionRoot.from_bytes(encode_json({"format": 1, "targets": {name: {}}}))
