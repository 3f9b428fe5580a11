builder:
  - jax==0.7.1
  - {no_deps: ./wheels/pallas_aot_test_frozen-1.0-py3-none-any.whl}
targets: cpu
kernels:
  add_one:
    function: pallas_aot_test_frozen:add_one
    signatures:
      - args:
          x: f32[8]
