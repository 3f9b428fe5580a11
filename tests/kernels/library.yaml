x-dtypes: &dtypes {dtype: [f32, bf16]}
x-qkv: &qkv
  q: dtype[1, 2, 256, 128]
  k: dtype[1, 2, 256, 128]
  v: dtype[1, 2, 256, 128]
kernels:
  flash:
    function: jax.experimental.pallas.ops.tpu.flash_attention:flash_attention
    signatures:
      - {matrix: *dtypes, args: *qkv, static: {causal: true, sm_scale: 0.125}}
  flash_segments:
    function: library:flash_segments
    signatures:
      - {matrix: *dtypes, args: {<<: *qkv, segments: "i32[1, 256]"}}
  splash:
    function: library:splash_causal
    signatures:
      - {matrix: *dtypes, args: *qkv}
  gmm:
    function: jax.experimental.pallas.ops.tpu.megablox:gmm
    signatures:
      - matrix: *dtypes
        args: {lhs: "dtype[256, 128]", rhs: "dtype[4, 128, 256]", group_sizes: "i32[4]"}
        static: {preferred_element_type: {dtype: $dtype}}
  paged:
    function: jax.experimental.pallas.ops.tpu.paged_attention:paged_attention
    signatures:
      - matrix: *dtypes
        args:
          q: dtype[2, 8, 128]
          k_pages: dtype[2, 16, 16, 128]
          v_pages: dtype[2, 16, 16, 128]
          lengths: i32[2]
          page_indices: i32[2, 8]
        static: {pages_per_compute_block: 4}
