# JAX's own kernels, with no wrapper.
targets:
  - torch_xla: "2.9"
    tpu: [v5e, v6e]
  - cpu

kernels:
  flash:
    function: jax.experimental.pallas.ops.tpu.flash_attention:flash_attention
    signatures:
      - matrix:
          dtype: [bf16, f32]
          seq: {from: 128, to: 512, times: 2}
        exclude:
          - {dtype: f32, seq: 512}
        args:
          q: dtype[1, 8, seq, 128]
          k: dtype[1, 8, seq, 128]
          v: dtype[1, 8, seq, 128]
        static:
          causal: true
          sm_scale: 0.125

  gmm:
    function: jax.experimental.pallas.ops.tpu.megablox:gmm
    signatures:
      - args:
          lhs: bf16[512, 256]
          rhs: bf16[4, 256, 128]
          group_sizes: i32[4]
        static:
          preferred_element_type: {dtype: bf16}
