"""A virtual TPU device and client, which make JAX's public platform queries describe the target on any machine."""

import datetime
import types
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.extend.backend

from pallas_aot.compiler.worker.jax_patches.callers import is_called_by_jax
from pallas_aot.payloads.targets import Chip

T = TypeVar("T")


class VirtualDevice:
    """The device that `jax.devices()` returns. It records whether a chip-specific property has been read."""

    platform = "tpu"
    id = process_index = host_id = task_id = core_on_chip = 0
    coords = (0, 0, 0)

    def __init__(self, chip: Chip, build_date: datetime.date) -> None:
        self._chip = chip
        self.is_chip_queried = False
        self.client = VirtualClient(self, build_date)

    @property
    def device_kind(self) -> str:
        """The name of the target chip. Reading it makes the trace depend on the chip."""
        self.is_chip_queried = True
        return self._chip.device_kinds[0]

    @property
    def num_cores(self) -> int:
        """The core count of the target chip. Reading it makes the trace depend on the chip."""
        self.is_chip_queried = True
        return self._chip.core_count

    def __str__(self) -> str:
        return "TPU_0(process=0,(0,0,0,0))"

    def __repr__(self) -> str:
        return "TpuDevice(id=0, process_index=0, coords=(0,0,0), core_on_chip=0)"


class VirtualClient:
    """The client that `get_backend()` returns, for a host with one chip."""

    platform = "tpu"

    def __init__(self, device: VirtualDevice, build_date: datetime.date) -> None:
        self._device = device
        self._build_date = build_date

    @property
    def platform_version(self) -> str:
        """The version text in libtpu's format, with the device kind and the build date."""
        return f"PJRT C API\nTFRT {self._device.device_kind}\nBuilt on {self._build_date:%b %d %Y} 00:00:00"

    def devices(self) -> list[VirtualDevice]:
        """Return a list of the one virtual device."""
        return [self._device]

    def device_count(self) -> int:
        """Return 1, since the virtual host has one chip."""
        return 1

    def process_index(self) -> int:
        """Return 0, since there is one virtual host."""
        return 0

    local_devices = devices
    local_device_count = device_count
    host_id = process_index


def patch_platform_queries(device: VirtualDevice) -> None:
    """Make JAX's public API report `device`, until the process exits.

    JAX itself still traces, and computes constants, on the CPU.
    """
    client = device.client
    original_get_backend = jax.extend.backend.get_backend

    def is_target(backend: object) -> bool:
        return backend in (None, "tpu", client)

    def list_devices(backend: str | None = None) -> list[VirtualDevice]:
        # JAX's first CPU device holds the target's arrays and reports itself as the TPU, so a request for the "cpu"
        # backend gets the second CPU device.
        return [device] if is_target(backend) else original_get_backend(backend).devices()[-1:]

    jax.devices = list_devices
    jax.local_devices = lambda process_index=None, backend=None, host_id=None: list_devices(backend)
    jax.device_count = jax.local_device_count = lambda backend=None: len(list_devices(backend))
    jax.process_count = jax.host_count = lambda backend=None: 1
    jax.process_index = jax.host_id = lambda backend=None: 0
    jax.process_indices = jax.host_ids = lambda backend=None: [0]
    jax.default_backend = lambda: "tpu"
    jax.extend.backend.get_default_device = lambda: device
    jax.extend.backend.backends = lambda: {"tpu": client, "cpu": original_get_backend("cpu")}
    jax.extend.backend.get_backend = lambda platform=None: (
        client if is_target(platform) else original_get_backend(platform)
    )
    if deprecated_bridge := vars(jax.lib).get("xla_bridge"):
        deprecated_bridge.get_backend = jax.extend.backend.get_backend
    jax.config.update("jax_num_cpu_devices", 2)
    _patch_device_properties(device)


def _patch_device_properties(virtual_device: VirtualDevice) -> None:
    """Make the first CPU device report the properties of `virtual_device` to all callers outside JAX.

    Arrays, shardings and meshes hold a real device, so kernel code can reach it through them.
    """

    def wrap_getter(name: str, original_getter: Callable[[jax.Device], T]) -> Callable[[jax.Device], T]:
        def get_value(device: jax.Device) -> T:
            if device.id or is_called_by_jax():
                return original_getter(device)
            value = getattr(virtual_device, name)
            return value() if isinstance(value, types.MethodType) else value

        return get_value

    for name in "platform", "device_kind", "client":
        setattr(jax.Device, name, property(wrap_getter(name, vars(jax.Device)[name].__get__)))
    for name in "__str__", "__repr__":
        setattr(jax.Device, name, wrap_getter(name, vars(jax.Device)[name]))
