kernels:
  flash:
    function: jax.experimental.pallas.ops.tpu.flash_attention:flash_attention
    grad: [q, k, v]
    signatures:
      - matrix: {seq: [128, 256]}
        args: {q: "f32[1, 2, seq, 128]", k: "f32[1, 2, seq, 128]", v: "f32[1, 2, seq, 128]"}
        static: {causal: true, sm_scale: 0.125}
  gmm:
    function: jax.experimental.pallas.ops.tpu.megablox:gmm
    grad: [lhs, rhs]
    signatures:
      - args: {lhs: "f32[128, 128]", rhs: "f32[3, 128, 128]", group_sizes: "i32[3]"}
  mixed:
    function: training:mixed
    grad: [x, w]
    signatures:
      - args: {x: "f32[8, 128]", w: "f32[128]", shift: "f32[]", steps: "i32[]"}
  affine:
    function: training:affine
    grad: [x, w]
    signatures:
      - matrix: {rows: [8, 16, 32, 128]}
        args: {x: "f32[rows, 128]", w: "f32[128, 128]"}
  halves:
    function: training:halves
    grad: x
    signatures:
      - matrix: {rows: [8, 16, 32]}
        args: {x: "f32[rows, 128]"}
  noisy:
    function: training:noisy
    grad: x
    signatures:
      - args: {x: "f32[8, 128]", seed: "i32[]"}
  forward_only:
    function: conventions:copy
    signatures:
      - args: {x: "f32[8, 128]"}
  spiral:
    function: training:spiral
    grad: z
    signatures:
      - args: {z: "c64[4]"}
