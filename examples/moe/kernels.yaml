targets:
  - torch_xla: "2.9"
    tpu: [v5e, v6e]
  - cpu

kernels:
  flash_attention:
    function: pallas_aot.stock:flash_attention   # stock kernels bring their own `grad`
    signatures:
      - args:
          q: f32[2, 2, 128, 64]
          k: f32[2, 2, 128, 64]
          v: f32[2, 2, 128, 64]
        static:
          causal: true
          sm_scale: 0.125

  gmm:
    function: pallas_aot.stock:gmm
    signatures:
      - matrix:
          width: [128, 256]        # up to 256, and down again
        args:
          lhs: f32[256, width]
          rhs: f32[4, width, 384 - width]
          group_sizes: i32[4]
