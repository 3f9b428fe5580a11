"""Compares converted payloads with those that each libtpu's own JAX writes for the same corpus.

The corpus is the stock kernels, the tutorial patterns, every expression at every dtype and rank, and random kernels.
The libtpu's own jaxlib reads both sides, and where it has Mosaic's passes it compiles them.
"""

import collections
import functools
import json
import re
from pathlib import Path

import pytest
from support import NEWEST_JAX, OLDEST_JAX, ROOT, STACK, get_builder_python, run_command

from pallas_aot.compiler.toolchain.releases import TOOLCHAINS
from pallas_aot.compiler.toolchain.selection import get_lowering_options
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.targets import Target
from pallas_aot.registry.revisions import open_revision, read_artifact, read_payloads
from pallas_aot.registry.stores import DirectoryStore
from pallas_aot.registry.traversal import iter_signature_rows

pytestmark = pytest.mark.slow
DIRECTORY = Path(__file__).parent
NATIVE_JAX = {row.libtpu: row.jax[0] for row in TOOLCHAINS if row.jax}
# The kernels whose lowering depends on whether JAX writes for its own libtpu or, as `jax.export` does, for older ones.
EXPORT_SENSITIVE_KERNELS = r"^(logistic|silu|log2|exp2|to_|transpose|reverse_axes|swap_|reciprocal|ne |isnan|\w+$)"
# Features that only an older JAX writes, each with the evidence that a newer libtpu still reads it.
LEGACY_FEATURES = {
    r"tpu\.wait_dma2\b": "XLA's dialect keeps the operation, with a version upgrade, and JAX wrote it until 0.11.2",
}
MIN_COMMON_KERNEL_COUNT = 2000
Comparison = collections.namedtuple("Comparison", "native converted errors")


def list_conversions():
    """Return pairs of a builder's JAX and a libtpu that is not its own."""
    if STACK != "differential":
        return [(NEWEST_JAX, "0.0.21"), (NEWEST_JAX, "0.0.50"), (OLDEST_JAX, "0.0.50")]
    pairs = [(jax, libtpu) for libtpu in NATIVE_JAX for jax in (NEWEST_JAX, OLDEST_JAX)]
    pairs += [(jax, "0.0.21") for jax in NATIVE_JAX.values() if jax != NEWEST_JAX]
    return [(jax, libtpu) for jax, libtpu in pairs if jax != NATIVE_JAX[libtpu]]


class Corpus:
    """A cache that lowers and analyzes the corpus once for each JAX and libtpu."""

    def __init__(self, directory, build_fixture):
        self._directory = directory
        self._build_fixture = build_fixture
        self._lower_kernels = functools.cache(self._lower_kernels)
        self.analyze_native = functools.cache(self.analyze_native)

    def _run_script(self, jax, name, *arguments):
        environment = {"PYTHONPATH": f"{ROOT}:{DIRECTORY.parent / 'mosaic'}"}
        run_command(get_builder_python(jax), "-W", "ignore", DIRECTORY / name, *arguments, env=environment)

    def _lower_kernels(self, options, name_pattern=""):
        path = self._directory / "lowered.json"
        self._run_script(options.jax, "lower_corpus.py", encode_json(options).decode(), path, name_pattern)
        return json.loads(path.read_text())

    def _build_stock_kernels(self, jax, libtpu):
        kernels = {}
        for fixture in "stock", "transformers":
            store = DirectoryStore(
                self._build_fixture(fixture, f'{{libtpu: "{libtpu}", tpu: [v6e]}}', jax=jax).registry
            )
            for row in iter_signature_rows(open_revision(store)):
                for kind, program in read_artifact(store, row.entry.artifact).get_programs().items():
                    kernels[f"stock {row.kernel} {kind} {row.key}"] = {"payloads": read_payloads(store, program)}
        return kernels

    def _analyze(self, kernels, libtpu):
        input_path = self._directory / "payloads.json"
        output_path = self._directory / "analysis.json"
        input_path.write_text(json.dumps(kernels))
        self._run_script(NATIVE_JAX[libtpu], "analyze_payloads.py", input_path, output_path)
        return json.loads(output_path.read_text())

    def analyze_native(self, libtpu):
        jax = NATIVE_JAX[libtpu]
        options = get_lowering_options(jax, Target("v6e", libtpu))
        kernels = self._lower_kernels(options._replace(as_exported=False)) | self._build_stock_kernels(jax, libtpu)
        exported = self._lower_kernels(options._replace(as_exported=True), EXPORT_SENSITIVE_KERNELS)
        return self._analyze(kernels | {f"exported {name}": item for name, item in exported.items()}, libtpu)

    def analyze_converted(self, jax, libtpu):
        """Return the analysis of each kernel that builds, and the error of each that does not."""
        kernels = self._lower_kernels(get_lowering_options(jax, Target("v6e", libtpu))) | self._build_stock_kernels(
            jax, libtpu
        )
        return self._analyze(kernels, libtpu), {name: item for name, item in kernels.items() if "error" in item}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, build_fixture):
    return Corpus(tmp_path_factory.mktemp("differential"), build_fixture)


@pytest.fixture(scope="module", params=list_conversions(), ids=lambda pair: f"jax-{pair[0]}-libtpu-{pair[1]}")
def comparison(request, corpus):
    jax, libtpu = request.param
    converted, errors = corpus.analyze_converted(jax, libtpu)
    return Comparison(corpus.analyze_native(libtpu), converted, errors)


def list_feature_sets(analyses):
    return [(name, set(features)) for name, analysis in analyses.items() for features in analysis["features"]]


def format_report(findings):
    return "".join(f"\n{key}: {value[:120]}" for key, value in sorted(findings.items()))


def test_enough_kernels_build_with_both_native_jax_and_version_conversion(comparison):
    assert len(comparison.native.keys() & comparison.converted.keys()) > MIN_COMMON_KERNEL_COUNT


def test_native_jaxlib_reads_converted_payloads(comparison):
    errors = {name: analysis["read_error"] for name, analysis in comparison.converted.items() if analysis["read_error"]}
    assert not errors, format_report(errors)


def test_converted_payloads_have_only_features_that_native_jax_writes(comparison):
    native_features = set().union(*(features for _, features in list_feature_sets(comparison.native)))

    kernels_by_feature = {
        feature: name
        for name, features in list_feature_sets(comparison.converted)
        for feature in features - native_features
        if not any(re.match(pattern, feature) for pattern in LEGACY_FEATURES)
    }

    assert not kernels_by_feature, format_report(kernels_by_feature)


def test_converted_payloads_have_every_feature_that_native_jax_always_writes(comparison):
    required_features = set.intersection(*(features for _, features in list_feature_sets(comparison.native)))

    kernels_by_feature = {
        feature: name
        for name, features in list_feature_sets(comparison.converted)
        for feature in required_features - features
    }

    assert not kernels_by_feature, format_report(kernels_by_feature)


def test_converted_payloads_compile_wherever_native_ones_do(comparison):
    regressions = {
        (name, generation): error
        for name, analysis in comparison.converted.items()
        for generation, error in analysis["compile_errors"].items()
        if name in comparison.native and generation not in comparison.native[name]["compile_errors"]
    }
    assert not regressions, format_report(regressions)


def test_conversion_never_raises_internal_error(comparison):
    internal_errors = {name: item["error"] for name, item in comparison.errors.items() if item["is_internal"]}
    assert not internal_errors, format_report(internal_errors)
