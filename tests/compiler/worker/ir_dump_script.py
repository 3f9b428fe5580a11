"""Runs a worker's steps with and without IR dumps, and prints a JSON report.

Usage, in a builder's interpreter and in the directory of kernel.py: ir_dump_script.py LOWERING_OPTIONS_JSON
"""

import json
import logging
import logging.handlers
import operator
import sys
from pathlib import Path
from unittest import mock

from pallas_aot.compiler.manifest.types import KernelSettings
from pallas_aot.compiler.toolchain.releases import LoweringOptions
from pallas_aot.compiler.worker.isolation.dependency_tracker import DependencyTracker, UntrackedStore
from pallas_aot.compiler.worker.jax_patches.target import TargetContext, install_common_patches
from pallas_aot.compiler.worker.lowering import passes
from pallas_aot.compiler.worker.steps import Steps, TraceSpec
from pallas_aot.payloads.serialization import decode_json, to_json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CHIPS, DEFAULT_GEOMETRY

CALL_SPEC = TraceSpec("function", Signature({"x": "f32[8, 128]"}, {}).key, None)
STABLEHLO_VERSION = "1.13.0"


def run_lowering_steps(steps, dump_directory):
    """Run every step that lowers. Return the text of their results, which has the digests, and their dependencies."""
    results = []
    dependencies = []

    def run_step(name, *args):
        result = steps.run_step(operator.methodcaller(name, *args))
        assert result.error is None, result.error
        results.append(repr(to_json(result.return_value)))
        dependencies.extend(result.dependencies)
        return result.return_value

    spec = CALL_SPEC._replace(dump_directory=dump_directory)
    artifact = run_step("trace_call", spec)
    run_step("trace_gradient", spec)
    check = run_step("trace_sample", spec._replace(role="sample"))
    reference = run_step("trace_call", spec.to_reference_spec(artifact))
    run_step("translate_artifact", artifact, DEFAULT_GEOMETRY, dump_directory and f"{dump_directory}/cpu")
    check = check._replace(reference=reference)
    run_step("add_stablehlo", artifact, check, STABLEHLO_VERSION, dump_directory and f"{dump_directory}/stablehlo")
    return {"results": results, "dependencies": dependencies}


def get_trace_error(steps, dump_directory):
    spec = CALL_SPEC._replace(dump_directory=str(Path(dump_directory).absolute()))
    return repr(steps.run_step(operator.methodcaller("trace_call", spec)).error)


def main(options_json):
    install_common_patches()
    target_context = TargetContext(CHIPS["v6e"], decode_json(LoweringOptions, options_json))
    sys.path.insert(0, str(Path.cwd()))
    tracker = DependencyTracker()
    settings = KernelSettings("kernel:double", reference="kernel:reference", sample="kernel:sample", grad=("x",))
    steps = Steps(settings, target_context, UntrackedStore(Path("store").absolute(), tracker), tracker)
    report = {
        "without_dumps": run_lowering_steps(steps, None),
        "with_dumps": run_lowering_steps(steps, str(Path("dumps").absolute())),
        "unwritable_error": get_trace_error(steps, "kernel.py"),
    }

    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("pallas_aot").addHandler(log)
    logging.getLogger("pallas_aot").setLevel(logging.DEBUG)
    with mock.patch.object(passes, "strip_locations", side_effect=RuntimeError("injected failure")):
        report["pass_error"] = get_trace_error(steps, "failed")
    report["log"] = [record.getMessage() for record in log.buffer]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
