x-rows: &rows {args: {x: "f32[16, 128]"}}
kernels:
  piped: {function: "newer_jax:piped", reference: "newer_jax:piped_reference", signatures: *rows}
  around: {function: "newer_jax:around", signatures: *rows}
