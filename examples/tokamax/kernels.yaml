# tokamax needs jax 0.12, and torch_xla 2.9's libtpu is of the age of jax 0.7. The build bridges the two.
builder:
  - jax==0.12.1
  - tokamax==0.0.18

targets:
  - torch_xla: "2.9"
    tpu: v6e
  - cpu

kernels:
  attention:
    function: tokamax:dot_product_attention
    grad: [query, key, value]
    signatures:
      - args:
          query: bf16[1, 256, 4, 128]
          key: bf16[1, 256, 2, 128]
          value: bf16[1, 256, 2, 128]
        static: {is_causal: true, implementation: mosaic}

  ragged_dot:
    function: tokamax:ragged_dot
    grad: [lhs, rhs]
    signatures:
      - args:
          lhs: bf16[256, 256]
          rhs: bf16[3, 256, 128]
          group_sizes: i32[3]
        static: {implementation: mosaic}
