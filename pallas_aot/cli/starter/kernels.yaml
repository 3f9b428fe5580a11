# `pallas-aot build` traces each signature for each target, into payloads/ and kernels.lock.
targets:
  - torch_xla: "2.9"     # the libtpu build that this release pins
    tpu: [v5e, v6e]
  - cpu                  # to develop and test with no TPU

kernels:
  add:
    function: my_kernels:add
    reference: my_kernels:add_reference   # what `pallas-aot verify --run` compares with
    signatures:
      - matrix:
          dtype: [f32, bf16]
          rows: [8, 256]
        args:
          x: dtype[rows, 128]
          y: dtype[rows, 128]
