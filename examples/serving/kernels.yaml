targets:
  - torch_xla: "2.9"
    tpu: [v5e, v6e]
  - cpu

x-buckets: &buckets
  tokens: {from: 16, to: 64, times: 2}

kernels:
  write:
    function: kv_cache:write
    signatures:
      - matrix: *buckets
        args:
          cache: bf16[33, 16, 4, 128]
          rows: bf16[tokens, 4, 128]
          slots: i32[tokens]

  attention:
    function: pallas_aot.stock:ragged_paged_attention
    signatures:
      - matrix: *buckets
        args:
          q: bf16[tokens, 8, 128]
          kv_pages: bf16[33, 16, 4, 128]
          kv_lens: i32[4]
          page_indices: i32[4, 8]
          cu_q_lens: i32[5]
          num_seqs: i32[1]
        static:
          sm_scale: 0.125
