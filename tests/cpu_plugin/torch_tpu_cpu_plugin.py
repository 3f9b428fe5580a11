"""A harness that runs the real torch_tpu on XLA's CPU plugin, with one device, for the tests and the benchmarks.

With this directory on PYTHONPATH, `import torch` finds the entry point beside this file before torch_tpu's own. A
program therefore needs no extra code, and one that never imports torch is unaffected.

torch_tpu loads the PJRT plugin that TPU_LIBRARY_PATH names. The CPU plugin lacks the behavior that torch_tpu expects
from three calls, so this module replaces those entries of the plugin's function table.
"""

import ctypes
import importlib.util
import mmap
import os
import re
import warnings
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

_MAX_OUTPUTS = 4096
_NAMED_VALUE_INT64 = 1  # A value of the enum PJRT_NamedValue_Type.
# The plugin's header predates the TPU topology extension, so its type id and function index are hard-coded.
_TPU_TOPOLOGY_EXTENSION = 16
_CHIP_COUNT_INDEX = 10  # The index of the extension's function that counts the chips.
_HEADER_FIELDS = [("struct_size", c_size_t), ("extension_start", c_void_p)]


class NamedValue(Structure):
    _fields_ = (*_HEADER_FIELDS, ("name", c_char_p), ("name_size", c_size_t), ("type", c_int), ("value", c_int64))
    _fields_ += (("value_size", c_size_t),)


class CreateClient(Structure):
    _fields_ = (*_HEADER_FIELDS, ("options", c_void_p), ("count", c_size_t))


class OutputMemoryKinds(Structure):
    _fields_ = (
        *_HEADER_FIELDS,
        ("executable", c_void_p),
        ("count", c_size_t),
        ("kinds", c_void_p),
        ("sizes", c_void_p),
    )


class ChipCount(Structure):
    _fields_ = (("struct_size", c_size_t), ("topology", c_void_p), ("count", c_int64))


class Extension(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("functions", c_void_p * 61))


def _make_api_struct(header_path):
    """Return the ctypes structure of `PJRT_Api`, with its functions in the order of the plugin's header."""
    names = re.findall(r"^  _PJRT_API_STRUCT_FIELD\(PJRT_(\w+)\);", header_path.read_text(), re.MULTILINE)
    fields = [*_HEADER_FIELDS, ("version", c_size_t * 3), *((name, c_void_p) for name in names)]
    return type("Api", (Structure,), {"_fields_": fields})


def _keep_alive(value):
    """Leak a reference to `value` and return it. Native code may use it after Python has cleared this module."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _get_permanent_address(value):
    return ctypes.addressof(_keep_alive(value))


def _make_native_function(field_values, next_function=None):
    """Return the address of a C function that sets fields of its argument struct, and then calls `next_function`.

    Without `next_function`, it returns a null error. The function is x86-64 machine code, because a Python callback
    would need the GIL, which torch_tpu may hold while it waits for a thread.
    """

    def encode_load(value):
        return b"\x48\xb8" + value.to_bytes(8, "little")  # mov rax, value

    code = b"".join(
        encode_load(value) + b"\x48\x89\x47" + bytes([field.offset]) for field, value in field_values
    )  # mov [rdi + f], rax
    code += encode_load(next_function) + b"\xff\xe0" if next_function else encode_load(0) + b"\xc3"  # jmp rax, or ret
    page = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(code)
    return _get_permanent_address(ctypes.c_char.from_buffer(page))


def _patch_api(api):
    """Replace the entries of the plugin's function table that torch_tpu cannot use."""
    # Create one CPU device instead of the default four, because a process group needs one device per process.
    name = b"cpu_device_count"
    option = _get_permanent_address(
        NamedValue(ctypes.sizeof(NamedValue), None, name, len(name), _NAMED_VALUE_INT64, 1, 1)
    )
    api.Client_Create = _make_native_function(
        [(CreateClient.options, option), (CreateClient.count, 1)], api.Client_Create
    )

    # torch.compile queries the memory kind of each output. `NumOutputs` fills in the count, because its argument
    # struct starts with the same fields.
    kinds = _get_permanent_address((c_char_p * _MAX_OUTPUTS)(*[b"device"] * _MAX_OUTPUTS))
    sizes = _get_permanent_address((c_size_t * _MAX_OUTPUTS)(*[len("device")] * _MAX_OUTPUTS))
    field_values = [(OutputMemoryKinds.kinds, kinds), (OutputMemoryKinds.sizes, sizes)]
    api.Executable_OutputMemoryKinds = _make_native_function(field_values, api.Executable_NumOutputs)

    # torch_tpu queries the chip count for each custom kernel.
    topology = Extension(ctypes.sizeof(Extension), _TPU_TOPOLOGY_EXTENSION, api.extension_start)
    topology.functions[_CHIP_COUNT_INDEX] = _make_native_function([(ChipCount.count, 1)])
    api.extension_start = _get_permanent_address(topology)


def _replace_cumsum():
    """Replace torch_tpu's `cumsum`, whose StableHLO is too new for the plugin. Transformers' `generate` needs it."""
    import torch

    def cumsum(x, dim, *, dtype=None):
        rows = x.movedim(dim, -1)
        positions = torch.arange(x.shape[dim], device=x.device)
        return (rows[..., None] * (positions[:, None] <= positions)).sum(-2, dtype=dtype).movedim(-1, dim)

    library = _keep_alive(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch warns when an operator is overridden.
        library.impl("cumsum", cumsum, "PrivateUse1")


def initialize_plugin():
    """Load and patch the CPU plugin, and register the "tpu" device. torch calls this entry point on import."""
    plugin_directory = Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).parent
    os.environ["TPU_LIBRARY_PATH"] = str(plugin_directory / "xla_cpu_pjrt.so")
    # Autograd needs a device, and torch_tpu counts any file in TPU_VISIBLE_DEVICE_PATHS as one.
    os.environ["TPU_VISIBLE_DEVICE_PATHS"] = __file__
    # These stop libtpu and XLA's gs:// file system from querying the cloud metadata server. Neither is used here.
    os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}
    plugin = ctypes.CDLL(os.environ["TPU_LIBRARY_PATH"])
    plugin.GetPjrtApi.restype = POINTER(_make_api_struct(plugin_directory / "include" / "pjrt_c_api.h"))
    _patch_api(plugin.GetPjrtApi().contents)
    warnings.filterwarnings("ignore", "//TorchTpu/Performance/TcMalloc/")

    from torch_tpu import _loader

    _loader._init_device("tpu")  # torch_tpu's own entry point registers the device only if the PCI bus has a TPU.
    _replace_cumsum()
