"""A substitute for the TPU's random number generator. It is deterministic, but its bits differ from a TPU's."""

import math

import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry
from pallas_aot.compiler.mosaic.executor.storage_types import Array, wrap_to_storage
from pallas_aot.compiler.mosaic.ir.nodes import Operation

HANDLERS = OpRegistry()
# These constants are the fractional bits of the golden ratio and of pi. They keep the state from being all zeros.
_INCREMENT = np.uint32(0x9E3779B9)
_INITIAL_KEY = np.array([0x243F6A88, 0x85A308D3], np.uint32)


def reset_generator(interpreter: Interpreter) -> None:
    """Reset the generator of the interpreter's core to its unseeded state."""
    interpreter.state[_get_state_key(interpreter)] = _INITIAL_KEY


def _get_state_key(interpreter: Interpreter) -> str:
    return f"generator of core {interpreter.core}"


def _mix_bits(words: Array) -> Array:
    """Apply MurmurHash3's finalizer, a permutation of 32-bit words in which each bit affects every other."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


@HANDLERS.register("tpu.prng_set_seed_32")
def _set_seed(interpreter: Interpreter, _: Operation, *seeds: Array) -> None:
    key = _INITIAL_KEY
    for seed in seeds:
        key = _mix_bits(_mix_bits(key ^ lax.bitcast_convert_type(seed, np.uint32)) + key[::-1])
    interpreter.state[_get_state_key(interpreter)] = key


@HANDLERS.register("tpu.prng_random_bits")
def _generate_random_bits(interpreter: Interpreter, operation: Operation) -> list[Array]:
    key = interpreter.state[_get_state_key(interpreter)]
    shape = operation.type.static_shape
    interpreter.state[_get_state_key(interpreter)] = _mix_bits(key + _INCREMENT)
    positions = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return [wrap_to_storage(_mix_bits(_mix_bits(positions + key[0]) ^ key[1]), operation.type.element)]
