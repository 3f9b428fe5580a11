targets:
  - torch_xla: "2.9"
    tpu: [v5e, v6e]
  - cpu

kernels:
  add:
    function: example_kernels:add
    reference: example_kernels:add_reference
    signatures:
      - args:
          x: f32[8, 128]
          y: f32[8, 128]

  rms_norm:
    function: example_kernels:rms_norm
    reference: example_kernels:rms_norm_reference
    grad: [x, weight]
    signatures:
      - matrix:
          rows: [128, 512]
        args:
          x: bf16[rows, 1024]
          weight: bf16[1024]
