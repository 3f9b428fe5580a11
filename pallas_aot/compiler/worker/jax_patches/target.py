"""Patches JAX to lower for a target TPU and libtpu version.

JAX normally queries the build machine for the TPU generation and the libtpu version. These patches make the queries
return the values of the target.
"""

import datetime
import importlib
import types
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import jax
import jax.experimental.pallas.tpu  # Import this first, or JAX's Mosaic modules hit an import cycle.
from jax.extend.core import Primitive
from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.mlir_utils import strip_locations
from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.toolchain.releases import LoweringOptions, parse_version
from pallas_aot.compiler.worker.jax_patches.callers import (
    check_caller_names,
    is_called_by_libtpu_age_check,
    is_called_by_pallas,
)
from pallas_aot.compiler.worker.jax_patches.collective_ids import patch_collective_ids
from pallas_aot.compiler.worker.jax_patches.context_pool import MlirContextPool
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module, patch_attributes
from pallas_aot.compiler.worker.jax_patches.lowering_fixes import install_lowering_fixes
from pallas_aot.compiler.worker.jax_patches.trace_state import reset_trace_state
from pallas_aot.compiler.worker.jax_patches.virtual_device import VirtualDevice, patch_platform_queries
from pallas_aot.compiler.worker.lowering.call_metadata import KernelLayout, read_layout
from pallas_aot.payloads.targets import Chip

P = ParamSpec("P")
T = TypeVar("T")
_HAS_LIBTPU_VERSIONS = JAX_VERSION >= jax_changes.LIBTPU_VERSION_QUERY
# Each JAX config option maps to the release that introduced it and the value to set.
_CONFIG_OVERRIDES = {
    # Embed every constant in the module. JAX would pass those above this size as extra arguments.
    "jax_embedded_constants_max_bytes": (jax_changes.EMBEDDED_CONSTANTS_OPTION, 2**62),
    # With this option, replica groups would name mesh axes, which older XLA cannot read.
    "jax_use_rgv3": (jax_changes.REPLICA_GROUPS_V3_OPTION, False),
    # With this option, JAX would store a payload's source locations outside the payload's body.
    "jax_mosaic_unzip_debug_locations": (jax_changes.UNZIP_DEBUG_LOCATIONS_OPTION, False),
}


def _get_pallas_primitives() -> list[Primitive]:
    """Return the primitives of this JAX release that call a kernel. Each has an `interpret` parameter."""
    primitives = [import_private_module("pallas.pallas_call").pallas_call_p]
    if JAX_VERSION < jax_changes.CORE_MAP_REMOVED:
        primitives.append(import_private_module("pallas.core").core_map_p)
    if JAX_VERSION >= jax_changes.MPMD_MAP_ADDED:
        primitives.append(import_private_module("pallas.mpmd").mpmd_map_p)
    return primitives


def install_common_patches() -> None:
    """Install the patches that are the same for every target. Call this once, before sessions fork."""
    _restrict_backends_to_cpu()
    _patch_backward_tracebacks()
    for name, (first_version, value) in _CONFIG_OVERRIDES.items():
        if first_version <= JAX_VERSION:
            jax.config.update(name, value)
    # Import the Pallas TPU lowering once, before forking. JAX would import it in each fork, at the first lowering.
    import_private_module("pallas.mosaic.pallas_call_registration")
    check_caller_names()
    install_lowering_fixes()
    # JAX attaches a stack to an error only for the innermost operation, and in 0.10.2 that stack may stop at a `jit`.
    # If the error appears to have no stack yet, JAX attaches that of every enclosing operation too.
    patch_attributes(import_private_module("source_info_util"), has_user_context=lambda error: False)
    # megablox queries the chip only for bf16 matmul support, which every chip has from v4 on.
    # Without that query, all chips can share one trace.
    megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.common")
    patch_attributes(megablox, supports_bfloat16_matmul=lambda: True)
    # With `flags=`, jax 0.7.1 writes the key `value` of the `backend_config` without quotes, which is invalid JSON.
    config = import_private_module("tpu_custom_call").CustomCallBackendConfig
    to_json = config.to_json
    patch_attributes(
        config, to_json=lambda *args, **kwargs: to_json(*args, **kwargs).replace(b'", value: {', b'", "value": {')
    )


def _patch_backward_tracebacks() -> None:
    """Give the operations of a `custom_vjp` backward rule their own tracebacks, not that of the forward call."""
    autodiff = import_private_module("interpreters.ad")
    source_info = import_private_module("source_info_util")
    has_fancy_rule = autodiff.custom_lin_p in autodiff.fancy_transposes
    table = autodiff.fancy_transposes if has_fancy_rule else autodiff.primitive_transposes
    transpose = table[autodiff.custom_lin_p]

    def transpose_with_new_source_info(*args: jax.Array, **params: object) -> list[jax.Array]:
        state = source_info._source_info_context
        outer_context = state.context
        state.context = source_info.new_source_info().replace(name_stack=outer_context.name_stack)
        try:
            return transpose(*args, **params)
        finally:
            state.context = outer_context

    table[autodiff.custom_lin_p] = transpose_with_new_source_info


def _restrict_backends_to_cpu() -> None:
    """Initialize only the CPU backend. At all other times, `jax_platforms` has its value on a TPU host."""
    bridge = import_private_module("xla_bridge")
    original_backends = bridge.backends

    def get_backends() -> Mapping[str, object]:
        if not bridge._backends:
            jax.config.update("jax_platforms", "cpu")
            original_backends()
            jax.config.update("jax_platforms", "tpu,cpu")
        return original_backends()

    # Mark JAX's PJRT plugins as already registered, because loading one could open an accelerator.
    patch_attributes(bridge, backends=get_backends, _plugins_registered=True)
    jax.config.update("jax_platforms", "tpu,cpu")


class TargetContext:
    """The patches and per-trace state that make JAX lower for one target, until the process exits."""

    def __init__(self, chip: Chip, options: LoweringOptions) -> None:
        self.options = options
        self.device = VirtualDevice(chip, datetime.date(*options.as_of))
        self.has_differentiated_pallas_call = False
        self.keep_locations = False
        self._are_caches_clear = False
        # This maps the bytecode of each Mosaic module of the current trace to the module's layout.
        self.layouts: dict[bytes, KernelLayout] = {}
        # The strings that identify this trace's barriers. Each `collective_id` is derived from one of them.
        self.barrier_keys: set[str] = set()
        self._context_pool = MlirContextPool()
        patch_collective_ids(self.barrier_keys)
        self._patch_device_queries()
        self._patch_libtpu_queries(options)
        self._disable_interpret_mode()
        self._patch_differentiation_rules()
        self._patch_payload_serialization()

    def begin_trace(self, *, keep_locations: bool = False) -> None:
        """Reset the per-trace state. `keep_locations` keeps source locations in the payloads."""
        if not self._are_caches_clear:
            self.clear_caches()
        self.keep_locations = keep_locations
        self.has_differentiated_pallas_call = False
        self._are_caches_clear = False

    def clear_caches(self) -> None:
        """Clear JAX's caches and the recorded layouts and barriers, so that one trace cannot affect the next."""
        reset_trace_state()
        self.layouts.clear()
        self.barrier_keys.clear()
        self._context_pool.end_trace()
        self._are_caches_clear = True

    def _patch_device_queries(self) -> None:
        patch_platform_queries(self.device)
        # JAX releases between these two versions get the device from `jax.extend.backend`, which is already patched.
        if JAX_VERSION < jax_changes.PIPELINE_USES_PUBLIC_DEVICE_QUERY:
            patch_attributes(import_private_module("pallas.mosaic.pipeline"), get_default_device=lambda: self.device)
        elif JAX_VERSION >= jax_changes.TPU_INFO_USES_PRIVATE_DEVICE_QUERY:
            is_moved = JAX_VERSION >= jax_changes.TPU_INFO_MOVED
            tpu_info = import_private_module("tpu_info" if is_moved else "pallas.mosaic.tpu_info")
            patch_attributes(tpu_info, pxla=types.SimpleNamespace(get_default_device=lambda: self.device))

    def _patch_libtpu_queries(self, options: LoweringOptions) -> None:
        # A payload that will be downgraded is first serialized in JAX's own Mosaic version.
        patch_attributes(
            import_private_module("tpu_custom_call"),
            get_ir_version=lambda _: None if options.downgrades else options.mosaic,
        )

        def is_libtpu_at_least(version: str) -> bool:
            # Pallas rejects a libtpu that is a month old, but the downgrade pass supports older versions.
            if is_called_by_libtpu_age_check():
                return True
            return parse_version(options.libtpu) >= parse_version(version)

        for module in map(import_private_module, ("pallas.mosaic.lowering", "cloud_tpu_init")):
            if _HAS_LIBTPU_VERSIONS:
                patch_attributes(module, is_libtpu_at_least=is_libtpu_at_least)
            else:
                patch_attributes(module, is_cloud_tpu_older_than=lambda *date: options.as_of < date[:3])

        def is_forward_compat(context: object) -> bool:
            """Return whether to use JAX's forward-compatible lowering, which is always the case outside Pallas.

            The XLA of torch_xla and torch_tpu is older than any JAX after 0.7.1.
            """
            return options.as_exported or not is_called_by_pallas()

        lowering = import_private_module("interpreters.mlir")
        patch_attributes(lowering.LoweringRuleContext, is_forward_compat=is_forward_compat)
        # Give Pallas the virtual TPU client as its backend, because without a backend it omits its newest features.
        if _HAS_LIBTPU_VERSIONS and not options.as_exported:
            original_get_backend = lowering.ModuleContext.get_backend

            def get_backend(context: object, optional: bool = False) -> object:
                return self.device.client if is_called_by_pallas() else original_get_backend(context, optional)

            patch_attributes(lowering.ModuleContext, get_backend=get_backend)

    def _disable_interpret_mode(self) -> None:
        """Lower every kernel for the TPU, even if its author passed `interpret=True`."""

        def wrap_bind(bind: Callable[..., T]) -> Callable[..., T]:
            return lambda *args, **params: bind(*args, **{**params, "interpret": False})

        for primitive in _get_pallas_primitives():
            primitive.bind = wrap_bind(primitive.bind)

    def _patch_differentiation_rules(self) -> None:
        """Record each attempt to differentiate a Pallas call, so that an error can name the cause.

        JAX has a forward-mode rule for some Pallas calls, and its errors for the others do not mention differentiation.
        """

        def wrap_rule(rule: Callable[P, T] | None) -> Callable[P, T]:
            def record_and_apply_rule(*args: P.args, **params: P.kwargs) -> T:
                self.has_differentiated_pallas_call = True
                if rule is None:
                    raise NotImplementedError("JAX has no differentiation rule for this Pallas call.")
                return rule(*args, **params)

            return record_and_apply_rule

        autodiff = import_private_module("interpreters.ad")
        for primitive in _get_pallas_primitives():
            for table in autodiff.primitive_jvps, autodiff.primitive_transposes:
                table[primitive] = wrap_rule(table.get(primitive))

    def _patch_payload_serialization(self) -> None:
        """Strip the locations of each Mosaic module before JAX serializes it, and record its layout."""
        custom_call = import_private_module("tpu_custom_call")
        serialize = custom_call._lower_mosaic_module_to_asm

        def serialize_and_record_layout(module: ir.Module, **options: object) -> tuple[object, ...]:
            if not self.keep_locations:
                strip_locations(module)
            bytecode, *other_results = serialize(module, **options)
            if not self.options.downgrades:
                self.layouts[bytecode] = read_layout(module, bytecode, self.options.mosaic)
            return bytecode, *other_results

        patch_attributes(custom_call, _lower_mosaic_module_to_asm=serialize_and_record_layout)
