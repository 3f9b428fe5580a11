"""The allowlist of the Mosaic features that each libtpu is known to read.

A successful parse by an old libtpu proves little: its parser skips unknown attributes, and accepts operations that its
compiler was never tested with. So the list is derived from `jax/_src/pallas/mosaic` at each JAX release. Each feature
is written with the names of a serialized payload:

tpu.matmul                     an operation
tpu.matmul:precision           an attribute of an operation, with any value; the suffix `=false` allows only that value
#tpu.core_type, #...<tc>       a kind of attribute or type, or one case of it
bf16                           a float type
window:pipeline_mode           a key of a kernel's `window_params`
"""

import functools
from collections.abc import Mapping

from pallas_aot.compiler.toolchain.releases import parse_version

# Features that are a particular use of an operation or attribute, and so have no MLIR name. Error messages show them.
SCALAR_ARGUMENT = "a reference of rank 0"
TYPED_PLACEHOLDER = "a placeholder for a float or an unsigned integer"
ARRAY_CONSTANT = "a constant whose elements differ"


def _expand_names(prefix: str, names: str, suffix: str = "") -> str:
    """Add `prefix` and `suffix` to each of the space-separated `names`. The result ends with a space."""
    return " ".join(f"{prefix}{name}{suffix}" for name in names.split()) + " "


# The whitespace-separated features that each libtpu adds. Listing an attribute also lists its operation.
_FEATURES_BY_LIBTPU = {
    "0.0.21": (
        _expand_names("arith.", "addf cmpf divf extf maximumf minimumf mulf negf remf subf truncf", ":fastmath")
        + _expand_names("arith.", "addi muli shli subi trunci", ":overflowFlags")
        + _expand_names(
            "arith.", "andi divsi divui extsi extui fptosi index_cast maxsi maxui minsi minui ori remsi remui"
        )
        + _expand_names("arith.", "select shrsi shrui sitofp xori cmpi:predicate constant:value")
        + _expand_names("arith.cmpf:predicate=", "1 2 3 4 5 6")  # The ordered predicates, from `oeq` to `one`.
        + _expand_names(
            "math.", "absf ceil cos exp exp2 floor log log1p powf round roundeven rsqrt sin sqrt", ":fastmath"
        )
        + _expand_names("math.", "tan:fastmath tanh:fastmath absi ctlz ctpop")
        + _expand_names("func.func:", "sym_name function_type dimension_semantics iteration_bounds scalar_prefetch")
        + _expand_names("func.func:", "scratch_operands window_params")
        + _expand_names("window:", "transform_indices window_bounds window_kind pipeline_mode")
        + """
        func.return cf.assert:msg scf.condition scf.for scf.if scf.while scf.yield
        memref.alloca:operandSegmentSizes memref.load:nontemporal=false memref.store:nontemporal=false
        vector.broadcast vector.extract:static_position vector.extract_strided_slice:offsets
        vector.extract_strided_slice:sizes vector.extract_strided_slice:strides vector.load:nontemporal=false
        vector.multi_reduction:kind vector.multi_reduction:reduction_dims vector.shape_cast
        vector.store:nontemporal=false vector.transpose:permutation
        tpu.assume_multiple:multiple tpu.bitcast tpu.concatenate:dimension tpu.delay tpu.device_id
        tpu.dynamic_gather:dimensions tpu.dynamic_rotate:dimension tpu.dynamic_rotate:stride
        tpu.dynamic_rotate:stride_dimension tpu.enqueue_dma:operandSegmentSizes tpu.enqueue_dma:priority
        tpu.iota:dimensions tpu.iteration_bound:dim tpu.log:formatted tpu.log:tag tpu.log_buffer:shape
        tpu.log_buffer:tag tpu.matmul:dimension_numbers tpu.matmul:precision tpu.matmul:transpose_lhs
        tpu.matmul:transpose_rhs tpu.memref_bitcast tpu.memref_reshape tpu.memref_slice:operandSegmentSizes
        tpu.memref_squeeze tpu.prng_random_bits tpu.prng_set_seed_32 tpu.reciprocal:approx
        tpu.region tpu.repeat:dimension tpu.repeat:times tpu.sem_alloc tpu.sem_barrier
        tpu.sem_read tpu.sem_signal:operandSegmentSizes tpu.sem_wait tpu.strided_load:strides
        tpu.strided_store:strides tpu.trace_start:level tpu.trace_start:message tpu.trace_stop
        tpu.transpose:permutation tpu.vector_store:add=false tpu.vector_store:operandSegmentSizes
        tpu.vector_store:strides tpu.wait_dma2:operandSegmentSizes tpu.wait_dma2:strict_ordering=false tpu.weird
        tpu.yield
        #arith.fastmath<none> #arith.overflow<none> #tpu.contract_precision<fp32> #tpu.dot_dimension_numbers
        #tpu.element_window f32 bf16 f16 f8E5M2 f8E4M3FN f8E4M3B11FNUZ
        #tpu.pipeline_mode<synchronous> #tpu.pipeline_mode<double_buffered> !tpu.semaphore !tpu.dma_semaphore strided
        """
        + _expand_names("#tpu.memory_space<", "any vmem smem cmem hbm semaphore_mem", ">")
        + _expand_names("#tpu.dimension_semantics<", "arbitrary parallel core_parallel", ">")
        + _expand_names("#vector.kind<", "add maximumf minimumf maxsi minsi maxui minui", ">")
    ),
    # jax 0.7.1 already emits the features listed for libtpu 0.0.23, but JAX's tests skip them on libtpu 0.0.21.
    "0.0.23": """tpu.reduce_index:axis tpu.reduce_index:kind #tpu.reduction_kind<arg_max> #tpu.reduction_kind<arg_min>
        #tpu.memory_space<host>""",
    "0.0.24": "f4E2M1FN",
    "0.0.30": """tpu.enqueue_dma:strict_ordering=false tpu.pack_elementwise:target_type tpu.stochastic_convert
        tpu.unpack_elementwise:index tpu.unpack_elementwise:source_type""",
    "0.0.34": "tpu.trace_value:label",
    "0.0.35": "math.atan2:fastmath math.erf:fastmath "
    + _expand_names("tpu.matmul_acc_lhs:", "acc load_staged_rhs mxu_index")
    + _expand_names("tpu.matmul_pop:", "acc mxu_index")
    + _expand_names("tpu.matmul_push_rhs:", "mxu_index staging_register transpose"),
    "0.0.37": "arith.fptoui arith.uitofp tpu.reciprocal:full_range window:revisit_mode #tpu.revisit_mode",
    "0.0.40": "arith.bitcast func.func:tpu.core_type #tpu.core_type<tc>",
    "0.0.41": "affine_map tpu.matmul:transpose_lhs_hint",
    "0.0.46": """scf.for:tpu.late_unroll #tpu.contract_precision<bf16x3> tpu.matmul_lhs_fifo:load_staged_rhs
        tpu.matmul_lhs_fifo:mxu_index tpu.matmul_pop_fifo:mxu_index""",
    "0.0.48": "math.log2:fastmath tpu.logistic tpu.reduce_precision:exponent_bits tpu.reduce_precision:mantissa_bits "
    + _expand_names("tpu.annotate:", "no_bank_conflict no_hazard no_hazard_no_deps no_store"),
    "0.0.50": "arith.mulsi_extended arith.mului_extended memref.memory_space_cast "
    + "tpu.memref_memory_space_is:memory_space "
    + _expand_names("tpu.wait_dma:", "operandSegmentSizes priority strict_ordering wait_target"),
    "0.0.53": "arith.cmpf:predicate=13 tpu.memref_pad tpu.request_p_state:p_state tpu.reshape "
    + "vector.multi_reduction:fastmath",
    "0.0.55": "#tpu.contract_precision<bf16x9> tpu.alloca_union:group_sizes",
}
_FORM_MIN_VERSIONS = {SCALAR_ARGUMENT: "0.0.40", TYPED_PLACEHOLDER: "0.0.44"}


@functools.cache
def get_min_libtpu_versions() -> Mapping[str, str]:
    """Return the oldest libtpu version that supports each feature."""
    min_versions = dict(_FORM_MIN_VERSIONS)
    for libtpu, features in _FEATURES_BY_LIBTPU.items():
        for feature in features.split():
            min_versions.setdefault(feature, libtpu)
            min_versions.setdefault(feature.partition(":")[0], libtpu)
    return min_versions


@functools.cache
def get_supported_features(libtpu: str) -> frozenset[str]:
    """Return the features that version `libtpu` or an earlier version added."""
    return frozenset(
        feature
        for feature, min_version in get_min_libtpu_versions().items()
        if parse_version(min_version) <= parse_version(libtpu)
    )
