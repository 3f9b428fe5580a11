"""The first JAX release that has each change on which a patch, a defect check or the executor depends.

Each value is a (major, minor, patch) tuple, to compare with the running JAX's version.
"""

# The JAX releases that changed how Pallas queries the device and libtpu
PIPELINE_USES_PUBLIC_DEVICE_QUERY = (0, 7, 2)  # Pallas's pipeline gets the device from `jax.extend.backend`.
TPU_INFO_USES_PRIVATE_DEVICE_QUERY = (0, 9, 2)  # `tpu_info` gets the device from `pxla`.
TPU_INFO_MOVED = (0, 11, 1)  # `tpu_info` moved from `pallas.mosaic` to the top of JAX's private package.
LIBTPU_VERSION_QUERY = (0, 11, 1)  # Pallas queries libtpu's version, and no longer its build date.

# The JAX releases that changed primitives or their lowering
MPMD_MAP_ADDED = (0, 9, 1)
CORE_MAP_REMOVED = (0, 11, 1)
SHARD_ALIKE_REMOVED = (0, 11, 2)
CORE_TYPE_ON_ENTRY_FUNCTION = (0, 10, 0)  # A payload's entry function has `tpu.core_type`, and is not named `main`.
AUTOMATIC_COLLECTIVE_IDS = (0, 11, 0)
MLIR_CONTEXT_REUSE = (0, 11, 1)
LEGACY_CPU_EMITTERS_REMOVED = (0, 11, 0)  # XLA's CPU backend has only the fusion emitters.

# Fixes of Pallas's lowering rules, which `worker/jax_patches/lowering_fixes.py` applies to earlier releases
UNSIGNED_OPERANDS_FIXED = (0, 9, 2)
FINAL_LOOP_INDEX_FIXED = (0, 12, 1)
PRODUCT_PRECISION_FIXED = (0, 12, 2)

# The JAX releases that added a `jax.config` option that a build overrides
EMBEDDED_CONSTANTS_OPTION = (0, 10, 1)
REPLICA_GROUPS_V3_OPTION = (0, 11, 0)
UNZIP_DEBUG_LOCATIONS_OPTION = (0, 12, 0)
