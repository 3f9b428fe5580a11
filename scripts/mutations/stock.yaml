# The stock Pallas kernels, at small signatures that still have several steps along their grids and loops.
builder: [jax==0.12.1]
targets: {libtpu: "0.0.53", tpu: v6e}
x-qkv: &qkv {q: "f32[1, 2, 256, 128]", k: "f32[1, 2, 256, 128]", v: "f32[1, 2, 256, 128]"}
x-pages: &pages
  k_pages: bf16[2, 16, 16, 128]
  v_pages: bf16[2, 16, 16, 128]
  lengths: i32[3]
  page_indices: i32[3, 6]
kernels:
  flash:
    function: pallas_aot.stock:flash_attention
    signatures:
      - args: {q: "bf16[1, 2, 256, 128]", k: "bf16[1, 2, 256, 128]", v: "bf16[1, 2, 256, 128]"}
        static:
          causal: true
          sm_scale: 0.125
          block_q: 128
          block_k_major: 128
          block_q_major_dkv: 128
          block_k_major_dkv: 128
          block_q_dq: 128
          block_k_major_dq: 128
  splash:
    function: pallas_aot.stock:splash_attention
    grad: []
    signatures:
      - args: {<<: *qkv, decoder_segment_ids: "i32[1, 256]"}
        static: {block_q: 128, block_kv: 128, block_kv_compute: 128}
  masked:
    function: pallas_aot.stock:masked_attention
    signatures:
      - args: {<<: *qkv, spans: "i32[1, 3, 256]", key_segments: "i32[1, 256]"}
        static: {block_q: 128, block_k: 128}
  gmm:
    function: pallas_aot.stock:gmm
    grad: []
    signatures:
      - args: {lhs: "bf16[384, 256]", rhs: "bf16[4, 256, 256]", group_sizes: "i32[4]"}
        static: {tiling: [128, 128, 128]}
  tgmm:
    function: pallas_aot.stock:tgmm
    signatures:
      - args: {lhs: "f32[256, 384]", rhs: "f32[384, 256]", group_sizes: "i32[4]"}
        static: {tiling: [128, 128, 128]}
  paged:
    function: pallas_aot.stock:paged_attention
    signatures:
      - args: {<<: *pages, q: "bf16[3, 16, 128]"}
        static: {pages_per_compute_block: 2}
  multi_query:
    function: pallas_aot.stock:multi_queries_paged_attention
    signatures:
      - args: {<<: *pages, q: "bf16[3, 16, 4, 128]", effective_q_lens: "i32[3]"}
        static: {num_kv_pages_per_compute_block: 2, num_queries_per_compute_block: 8}
  ragged:
    function: pallas_aot.stock:ragged_paged_attention
    signatures:
      - args:
          q: bf16[32, 4, 128]
          kv_pages: bf16[16, 16, 2, 128]
          kv_lens: i32[3]
          page_indices: i32[3, 4]
          cu_q_lens: i32[4]
          num_seqs: i32[1]
        static: {sm_scale: 0.125, num_kv_pages_per_block: 2, num_queries_per_block: 16}
  quantized:
    function: pallas_aot.stock:quantized_matmul_int8
    signatures:
      - args: {x: "bf16[256, 256]", w: "i8[256, 256]", scalar: "f32[256]"}
        static: {batch_block_size: 128, out_block_size: 128, in_block_size: 128}
