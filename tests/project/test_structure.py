"""Tests of the package's structure: import directions, public names and start-up."""

import ast
import collections
import graphlib
import re
import sys

import pytest
from support import ROOT, run_command

import pallas_aot

PACKAGE = ROOT / "pallas_aot"
MAX_MODULE_COUNT = 16
ALLOWED_LAYERS = {
    "payloads": set(),
    "registry": {"payloads"},
    "numerics": {"payloads"},
    "ipc": {"payloads"},
    "stock": set(),
    "compiler": {"payloads", "registry", "numerics", "ipc", "stock"},
    "runtime": {"payloads", "registry", "numerics", "ipc"},
    "cli": {"payloads", "registry", "ipc", "compiler", "runtime"},
}
# The paths that may import each heavy or internal module.
ALLOWED_IMPORTERS = {
    "jax": ("compiler/worker/", "compiler/mosaic/", "stock/"),
    "jaxlib": ("compiler/worker/", "compiler/mosaic/"),
    "pallas_aot.compiler.mosaic": ("compiler/worker/", "compiler/mosaic/"),
    "pallas_aot.compiler.worker": ("compiler/worker/",),
    "torch": ("runtime/",),
    "torch_xla": (
        "runtime/backends/xla/",
        "runtime/adapters/torch_xla/patch.py",
        "runtime/adapters/torch_xla/calls.py",
    ),
    "torch_tpu": ("runtime/backends/tpu/",),
    "pallas_aot.runtime.backends.tpu": ("runtime/backends/",),
    "pallas_aot.runtime.backends.xla": ("runtime/backends/", "runtime/adapters/torch_xla/calls.py"),
}


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_package_imports(directory=PACKAGE):
    """Return (importer's path in the package, imported name) for every import under `directory`."""
    return [(str(path.relative_to(PACKAGE)), name) for path in directory.rglob("*.py") for name in iter_imports(path)]


def is_in_package(name, package):
    return f"{name}.".startswith(f"{package}.")


@pytest.mark.parametrize("layer", ALLOWED_LAYERS)
def test_layer_imports_only_lower_layers(layer):
    imports = list_package_imports(PACKAGE / layer)

    imported_layers = {name.split(".")[1] for _, name in imports if is_in_package(name, "pallas_aot")}

    assert imported_layers <= ALLOWED_LAYERS[layer] | {layer}


@pytest.mark.parametrize("layer", ["payloads", "ipc"])
def test_base_layer_imports_only_standard_library(layer):
    imported_packages = {name.partition(".")[0] for _, name in list_package_imports(PACKAGE / layer)}

    assert imported_packages <= {*sys.stdlib_module_names, "pallas_aot"}


def test_heavy_modules_are_imported_only_from_allowed_paths():
    violations = [
        (importer, name)
        for importer, name in list_package_imports()
        for package, allowed_paths in ALLOWED_IMPORTERS.items()
        if is_in_package(name, package) and not importer.startswith(allowed_paths)
    ]

    assert violations == []


def test_import_graph_has_no_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        name: {module if module in paths else module.rpartition(".")[0] for module in iter_imports(path)} & paths.keys()
        for name, path in paths.items()
    }
    # Check that the graph includes imports inside functions, such as this one.
    assert "pallas_aot.runtime.torch_ops.dynamo" in graph["pallas_aot.runtime.kernel"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("pattern", "allowed_directory"),
    [(r"jax\._src|import_private_module", "compiler/worker/jax_patches"), (r"\._XLAC", "runtime/backends/xla")],
    ids=["jax", "torch_xla"],
)
def test_private_api_is_used_in_one_directory(pattern, allowed_directory):
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())]

    assert {str(path.parent) for path in paths} == {allowed_directory}


def test_type_checker_reports_misuse_of_public_api(project):
    source = """
        import pallas_aot
        pallas_aot.lod("payloads")
        pallas_aot.load("payloads", on_miss="ignore", tagret="v6e")
        pallas_aot.load("payloads", lock="kernels.lock")["add"].preload().name + 1
    """
    options = "--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache", "--follow-imports=silent"
    file = project.write("program.py", source).path / "program.py"
    report = run_command(sys.executable, "-m", "mypy", *options, file, cwd=ROOT, status=1).stdout
    assert re.findall(r"program.py:(\d+): error: .*\[(.*)\]", report) == [
        ("3", "attr-defined"),
        ("4", "call-arg"),
        ("4", "arg-type"),
        ("5", "operator"),
    ]


PUBLIC_ERRORS = {name for name in pallas_aot.__all__ if name.endswith("Error")}


def test_package_exports_only_documented_names():
    assert set(pallas_aot.__all__) - PUBLIC_ERRORS == {
        "Kernel",
        "Kernels",
        "attention",
        "load",
        "register_transformers",
        "replace_torch_xla_kernels",
        "__version__",
    }


def test_package_exports_every_error_class():
    assert {name for name in vars(pallas_aot.payloads.errors) if name.endswith("Error")} == PUBLIC_ERRORS


def test_every_error_derives_from_pallas_aot_error():
    assert all(issubclass(getattr(pallas_aot, name), pallas_aot.PallasAotError) for name in PUBLIC_ERRORS)


@pytest.mark.parametrize("command", ["--help", "list", "build"])
def test_commands_import_neither_jax_nor_torch(project, command):
    project.write_default_project().build()
    stderr = project.run_cli(command, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"jax", "torch", "torch_xla", "numpy"}


def test_test_modules_do_not_import_each_other():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not [module for module in iter_imports(path) if re.search(r"\btest_", module)], path


def test_package_directories_do_not_exceed_maximum_module_count():
    module_counts = collections.Counter(
        str(path.parent.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"
    )

    oversized_directories = {directory for directory, count in module_counts.items() if count > MAX_MODULE_COUNT}

    assert oversized_directories <= {"cli", "stock"}


TORCH_INTERNALS = "runtime/torch_ops/internals.py"
NAMED_TUPLE_MEMBERS = {"_replace", "_asdict", "_fields"}
# The names through which a backend reaches the private API of its own framework.
FRAMEWORK_ROOTS = {"_C", "torch_xla", "_device_ops_backend", "execution_mode"}
# The private attributes that each file may use, other than those of torch itself.
ALLOWED_PRIVATE_ATTRIBUTES = {
    "runtime/adapters/transformers/experts.py": {"experts._apply_gate", "experts._apply_post_expert_norm"},
    "runtime/backends/tpu/__init__.py": {"torch.tpu._initialized"},  # `torch.tpu` is a module of torch_tpu.
    "runtime/dispatch/spmd_warning.py": {"sys._getframe"},
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_private_uses(path):
    """Yield each private import from torch, and each private attribute that the module at `path` does not define."""
    relative_path = path.relative_to(PACKAGE).as_posix()
    nodes = list(ast.walk(ast.parse(path.read_text())))
    for module in iter_imports(path):
        top_level_name, *inner_names = module.split(".")
        if top_level_name == "torch" and any(map(is_private, inner_names)):
            yield module
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    defined_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined_names |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for node in attributes:
        expression = ast.unparse(node)
        root_name = expression.partition(".")[0]
        if expression in ALLOWED_PRIVATE_ATTRIBUTES.get(relative_path, ()):
            continue
        if relative_path.startswith("runtime/backends/") and root_name in FRAMEWORK_ROOTS:
            continue
        if root_name == "torch" or node.attr not in defined_names | NAMED_TUPLE_MEMBERS:
            yield expression


def test_only_internals_module_uses_private_torch_api():
    """This also keeps each runtime module from using the private attributes of another, such as those of `Kernel`."""
    uses_by_file = {
        path.relative_to(PACKAGE).as_posix(): uses
        for path in (PACKAGE / "runtime").rglob("*.py")
        if (uses := set(find_private_uses(path)))
    }

    assert {"torch._ops.OpOverload", "torch._C", "tensor._version"} <= uses_by_file.pop(TORCH_INTERNALS)
    assert uses_by_file == {}, uses_by_file
