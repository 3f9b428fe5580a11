x-qkv: &qkv {q: "bf16[1, 2, 256, 128]", k: "bf16[1, 2, 256, 128]", v: "bf16[1, 2, 256, 128]"}
x-pages: &pages
  k_pages: f32[2, 16, 16, 128]
  v_pages: f32[2, 16, 16, 128]
  lengths: i32[2]
  page_indices: i32[2, 8]
kernels:
  flash:
    function: pallas_aot.stock:flash_attention
    signatures:
      - args: {<<: *qkv, q_segment_ids: "i32[1, 256]", kv_segment_ids: "i32[1, 256]", ab: "bf16[1, 2, 256, 256]"}
      - args: {q: "f32[2, 130, 64]", k: "f32[2, 600, 64]", v: "f32[2, 600, 64]"}
  splash:
    function: pallas_aot.stock:splash_attention
    signatures:
      - args: {<<: *qkv, decoder_segment_ids: "i32[1, 256]"}
        static: {config: '{"attentiontype_local_sliding": true, "slide_window_size": 50}'}
  gmm:
    function: pallas_aot.stock:gmm
    signatures:
      - args: {lhs: "f32[300, 128]", rhs: "f32[4, 128, 256]", group_sizes: "i32[4]"}
      - args: {lhs: "bf16[256, 128]", rhs: "bf16[2, 256, 128]", group_sizes: "i32[4]", group_offset: "i32[]"}
        static: {transpose_rhs: true}
  tgmm:
    function: pallas_aot.stock:tgmm
    signatures:
      - args: {lhs: "f32[128, 256]", rhs: "f32[256, 128]", group_sizes: "i32[3]"}
  paged:
    function: pallas_aot.stock:paged_attention
    signatures:
      - {args: {<<: *pages, q: "f32[2, 8, 128]"}, static: {pages_per_compute_block: 4}}
  multi:
    function: pallas_aot.stock:multi_queries_paged_attention
    signatures:
      - args: {<<: *pages, q: "f32[2, 16, 8, 128]", effective_q_lens: "i32[2]"}
        static: {num_kv_pages_per_compute_block: 8, num_queries_per_compute_block: 8}
  ragged:
    function: pallas_aot.stock:ragged_paged_attention
    signatures:
      - args:
          q: bf16[32, 8, 128]
          kv_pages: bf16[32, 16, 4, 128]
          kv_lens: i32[3]
          page_indices: i32[3, 8]
          cu_q_lens: i32[4]
          num_seqs: i32[1]
  quantized:
    function: pallas_aot.stock:quantized_matmul_int8
    signatures:
      - matrix: {activations: [true, false]}
        args: {x: "bf16[16, 256]", w: "i8[128, 256]", scalar: "f32[128]"}
        static: {quantize_activation: $activations, batch_block_size: 128, out_block_size: 128, in_block_size: 128}
