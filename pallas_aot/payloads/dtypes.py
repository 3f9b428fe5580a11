"""The table of dtypes that both JAX and torch_xla support, and the parser for their names."""

from typing import NamedTuple

from pallas_aot.payloads.formatting import format_suggestion, quote_name


class DType(NamedTuple):
    """A supported element type.

    Attributes:
        name: The name used in signatures, such as "bf16".
        library_name: The name in JAX and torch, such as "bfloat16".
        xla_name: The name in HLO text.
        tolerance: The error allowed between two correct implementations, relative to the local scale.
    """

    name: str
    library_name: str
    xla_name: str
    tolerance: float

    @property
    def is_inexact(self) -> bool:
        """Whether this is a floating-point or complex type."""
        return self.tolerance > 0


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bf16", "bfloat16", "bf16", 2e-2),
        DType("f32", "float32", "f32", 1e-4),
        DType("f16", "float16", "f16", 4e-3),
        DType("f8e4m3fn", "float8_e4m3fn", "f8e4m3fn", 0.13),
        DType("f8e5m2", "float8_e5m2", "f8e5m2", 0.26),
        DType("c64", "complex64", "c64", 1e-4),
        DType("i8", "int8", "s8", 0),
        DType("i16", "int16", "s16", 0),
        DType("i32", "int32", "s32", 0),
        DType("u8", "uint8", "u8", 0),
        DType("u16", "uint16", "u16", 0),
        DType("u32", "uint32", "u32", 0),
        DType("bool", "bool", "pred", 0),
    )
}

_DTYPES_BY_ALIAS = {
    alias: dtype for dtype in DTYPES.values() for alias in (dtype.name, dtype.library_name, dtype.xla_name)
}
_DTYPES_BY_ALIAS |= {"half": DTYPES["f16"], "short": DTYPES["i16"], "bool_": DTYPES["bool"]}
_64_BIT_ALIASES = {"f64", "float64", "double", "i64", "s64", "int64", "long", "u64", "uint64", "c128", "complex128"}
_4_BIT_JAX_NAMES = dict.fromkeys(["i4", "s4", "int4"], "int4") | dict.fromkeys(["u4", "uint4"], "uint4")
_4_BIT_JAX_NAMES |= dict.fromkeys(
    ["f4", "fp4", "f4e2m1", "f4e2m1fn", "float4_e2m1fn", "float4_e2m1fn_x2"], "float4_e2m1fn"
)


def parse_dtype(text: str) -> DType:
    """Return the dtype named by `text`, which may be any alias, or raise ValueError with the reason."""
    alias = text.strip().lower()
    module, _, name = alias.rpartition(".")
    if module in ("torch", "jnp", "jax.numpy", "np", "numpy"):
        # A bare `float` is 32 bits wide in torch and 64 in NumPy, so only torch's is accepted.
        alias = {"torch.float": "f32", "torch.int": "i32"}.get(alias, name)
    if alias in _DTYPES_BY_ALIAS:
        return _DTYPES_BY_ALIAS[alias]
    if alias in _64_BIT_ALIASES:
        raise ValueError(
            f"{alias} is a 64-bit type, which JAX would silently narrow to 32 bits. "
            "Use a 32-bit type, and cast the tensor before the call."
        )
    if jax_name := _4_BIT_JAX_NAMES.get(alias):
        raise ValueError(
            f"{alias} has 4 bits, and torch cannot pass such a tensor. Pack two values per byte, the first in the low "
            "half (`w[..., 0::2] & 15 | w[..., 1::2] << 4`), declare `u8[..., n // 2]`, and unpack it in a wrapper: "
            f"`jax.lax.bitcast_convert_type(w, jnp.{jax_name}).reshape(*w.shape[:-1], -1)`."
        )
    raise ValueError(f"Unsupported dtype {quote_name(alias)}. {format_suggestion(alias, DTYPES)}")
