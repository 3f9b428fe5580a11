"""What the XLA of each libtpu and framework accepts in the module around the payloads."""

# The StableHLO version of jaxlib 0.7.1, which is as old as the XLA of torch_xla 2.9.
TORCH_XLA_STABLEHLO_VERSION = "1.13.0"
# The CHLO operations for which torch_xla's XLA has an HLO instruction. It has none for sinh, acos and others, which
# later XLA versions keep as instructions instead of decomposing them.
TORCH_XLA_CHLO_OPS = "chlo.erf", "chlo.ragged_dot", "chlo.top_k"

# Each custom call of a TPU lowering maps to the oldest libtpu whose JAX release emits it.
MIN_LIBTPU_BY_CALL_TARGET = {
    "ApproxTopK": "0.0.21",
    "Eigh": "0.0.21",
    "LayoutConstraint": "0.0.21",
    "LuDecomposition": "0.0.21",
    "ProductOfElementaryHouseholderReflectors": "0.0.21",
    "Qr": "0.0.21",
    "SPMDFullToShardShape": "0.0.21",
    "SPMDShardToFullShape": "0.0.21",
    "Sharding": "0.0.21",
    "annotate_device_placement": "0.0.21",
    "tpu_custom_call": "0.0.21",
    "AllocateBuffer": "0.0.23",
}

# The oldest libtpu that supports each way of passing arrays to a Mosaic call.
MIN_LIBTPU_FOR_SMEM_ALIAS = "0.0.24"
MIN_LIBTPU_FOR_SMEM_OUTPUT_WITH_DYNAMIC_GRID = "0.0.30"
MIN_LIBTPU_FOR_SMALL_RANK_1_BLOCK = "0.0.37"
