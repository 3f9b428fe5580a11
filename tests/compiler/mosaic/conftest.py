"""Configuration for tests that run in an environment with JAX and without torch. tests/run_suites.py starts them."""

import importlib
import types

import jax
import jax.experimental.pallas.tpu
from jax._src.pallas.mosaic import pipeline

jax.config.update("jax_platforms", "cpu")
# LLVM's optimizations would take most of the test time.
jax.config.update("jax_disable_most_optimizations", True)
if "jax_mosaic_unzip_debug_locations" in jax.config.values:  # `pallas-aot build` disables this option too.
    jax.config.update("jax_mosaic_unzip_debug_locations", False)

# Pallas queries the device kind and the core count while it traces. Nothing else about the chip is mocked.
CHIP = types.SimpleNamespace(device_kind="TPU v5", num_cores=2, platform="tpu")
if jax.__version__ == "0.7.1":
    pipeline.get_default_device = lambda: CHIP
else:
    tpu_info = importlib.import_module(f"jax._src.{'pallas.mosaic.' * (jax.__version__ < '0.11.1')}tpu_info")
    tpu_info.pxla = types.SimpleNamespace(get_default_device=lambda: CHIP)
