"""Reads payloads with the interpreter's jaxlib, after its version upgrade, and writes their features as JSON.

Usage: analyze_payloads.py INPUT_PATH OUTPUT_PATH

The analysis shares no code with the product's allowlist, so that it does not share its mistakes.
"""

import base64
import json
import os
import re
import sys
from pathlib import Path

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from pallas_aot.compiler.worker.jaxlib_session import _format_frontend_pipeline

MAX_RANK = 3  # Higher ranks count as 3, since Mosaic tiles the last two dimensions and treats all others alike.


def get_attributes(owner):
    return {owner[index].name: owner[index].attr for index in range(len(owner))}


def format_type(value_type):
    if isinstance(value_type, ir.MemRefType):
        return f"memref {value_type.element_type} rank {min(value_type.rank, MAX_RANK)}"
    if isinstance(value_type, ir.VectorType):
        return f"{value_type.element_type} rank {min(value_type.rank, MAX_RANK)}"
    return f"{value_type} scalar"


def list_operation_features(operation):
    name = operation.name
    yield name
    yield from (f"{name} attribute {key}" for key in get_attributes(operation.attributes))
    operand_types = [format_type(value.type) for value in operation.operands]
    result_types = [format_type(value.type) for value in operation.results]
    yield from (f"{name} operand {text}" for text in operand_types)
    yield from (f"{name} result {text}" for text in result_types)
    if any("strided<" in str(value.type) for value in operation.results):
        yield f"{name} with a strided layout"
    if name.startswith("arith.") and len(operand_types) == 1:
        yield f"{name} from {operand_types[0]} to {result_types[0]}"
    if name in ("arith.cmpf", "vector.multi_reduction"):
        yield f"{name} {operation.attributes['predicate' if name == 'arith.cmpf' else 'kind']}"


def list_config_features(value, path="config"):
    if isinstance(value, list):
        for item in value:
            yield from list_config_features(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from list_config_features(item, f"{path}.{key}")


def list_features(config, module):
    yield from list_config_features(config)
    yield from (f"module attribute {key}" for key in get_attributes(module.operation.attributes))
    entry = module.body.operations[0].operation
    entry_attributes = get_attributes(entry.attributes)
    yield from (f"entry attribute {key}" for key in entry_attributes)
    if "tpu.core_type" not in entry_attributes:  # Without `tpu.core_type`, Mosaic finds the entry function by name.
        yield f"entry name {entry_attributes['sym_name'].value}"
    for argument in entry.regions[0].blocks[0].arguments:
        yield f"entry argument {format_type(argument.type)}"
    for window in entry_attributes.get("window_params", ()):
        for key, value in get_attributes(window).items():
            yield f"window attribute {key} {type(value).__name__}"
    operations = []
    module.operation.walk(lambda operation: operations.append(operation) or ir.WalkResult.ADVANCE)
    for operation in operations:
        if operation.name not in ("builtin.module", "func.func"):
            yield from list_operation_features(operation)


def format_error(error):
    message = error.error_diagnostics[0].message if error.error_diagnostics else error.message
    return re.sub(r"\s+", " ", message)[:200]


def find_compile_error(module, passes):
    """Run Mosaic's passes in a fork, since some of them abort the process."""
    read_descriptor, write_descriptor = os.pipe()
    if not (process_id := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            passes.run(module.operation)
        except ir.MLIRError as error:
            os.write(write_descriptor, format_error(error).encode())
        os._exit(0)
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        message = pipe.read()
    return "the compiler crashed" if os.waitpid(process_id, 0)[1] else message or None


def analyze_kernel(payloads, passes_by_generation):
    analysis = {"features": [], "read_error": None, "compile_errors": {}}
    for config in map(json.loads, payloads):
        try:
            module = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]))
            PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
        except ir.MLIRError as error:
            analysis["read_error"] = format_error(error)
            continue
        analysis["features"].append(sorted(set(list_features(config, module))))
        for generation, passes in passes_by_generation.items():
            if error := find_compile_error(module, passes):
                analysis["compile_errors"][generation] = error
    return analysis


def main(input_path, output_path):
    kernels = json.loads(Path(input_path).read_text())
    with mlir.make_ir_context() as context:
        context.enable_multithreading(False)  # `find_compile_error` forks, and the child has no MLIR thread pool.
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        try:
            passes = {generation: PassManager.parse(_format_frontend_pipeline(generation)) for generation in (5, 6)}
        except ValueError:  # jaxlib has no Mosaic passes after 0.8.1.
            passes = {}
        results = {
            name: analyze_kernel(item["payloads"], passes) for name, item in kernels.items() if "payloads" in item
        }
    Path(output_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
