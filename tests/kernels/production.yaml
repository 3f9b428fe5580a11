kernels:
  flash:
    function: pallas_aot.stock:flash_attention
    signatures:
      - args: {q: "bf16[4, 32, 8192, 128]", k: "bf16[4, 32, 8192, 128]", v: "bf16[4, 32, 8192, 128]"}
        static: {causal: true}
  jax_flash:
    function: jax.experimental.pallas.ops.tpu.flash_attention:flash_attention
    grad: [q, k, v]
    signatures:
      - args: {q: "bf16[4, 32, 8192, 128]", k: "bf16[4, 32, 8192, 128]", v: "bf16[4, 32, 8192, 128]"}
  splash:
    function: library:splash_causal
    signatures:
      - args: {q: "bf16[4, 32, 8192, 128]", k: "bf16[4, 8, 8192, 128]", v: "bf16[4, 8, 8192, 128]"}
  paged:
    function: jax.experimental.pallas.ops.tpu.paged_attention:paged_attention
    signatures:
      - args:
          q: bf16[64, 32, 128]
          k_pages: bf16[8, 16384, 16, 128]
          v_pages: bf16[8, 16384, 16, 128]
          lengths: i32[64]
          page_indices: i32[64, 256]
        static: {pages_per_compute_block: 16}
  ragged:
    function: jax.experimental.pallas.ops.tpu.ragged_paged_attention:ragged_paged_attention
    signatures:
      - args:
          q: bf16[1024, 32, 128]
          kv_pages: bf16[8192, 16, 16, 128]
          kv_lens: i32[128]
          page_indices: i32[128, 128]
          cu_q_lens: i32[129]
          num_seqs: i32[1]
  gmm:
    function: jax.experimental.pallas.ops.tpu.megablox:gmm
    grad: [lhs, rhs]
    signatures:
      - args: {lhs: "bf16[16384, 4096]", rhs: "bf16[8, 4096, 14336]", group_sizes: "i32[8]"}
        static: {tiling: [512, 1024, 1024], preferred_element_type: {dtype: bf16}}
