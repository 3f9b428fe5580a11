# pallas-aot 0.2.0 built `newer_jax` and `barrier` with jax 0.12.2, and the other kernels with jax 0.7.1.
targets:
  - {libtpu: "0.0.21", tpu: v6e}
  - {libtpu: "0.0.42", tpu: v6e}
kernels:
  correct: {function: defective:add, signatures: &tile {args: {x: "f32[8, 128]"}}}
  newer_jax: {function: defective:add, signatures: *tile}
  layout: {function: defective:layout, signatures: {args: {x: "f32[2, 2, 8, 128]"}}}
  precision: {function: defective:precision, signatures: {args: {x: "bf16[128, 128]"}}}
  barrier: {function: defective:barrier, signatures: *tile}
  side_effect: {function: defective:side_effect, signatures: *tile}
  unsigned: {function: defective:unsigned, signatures: {args: {x: "u8[128, 128]"}}}
