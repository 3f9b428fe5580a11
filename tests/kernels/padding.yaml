kernels:
  product:
    function: padding:product
    grad: [x, y]
    signatures:
      - matrix: {rows: [8, 24], columns: [4, 16]}
        args: {x: "f32[rows, 128]", y: "f32[columns, 128]"}
  summary:
    function: padding:summary
    signatures:
      - matrix: {rows: [4, 8, 32]}
        args: {x: "f32[rows, 2]", ids: "i32[rows]", weights: "f32[2]"}
      - args: {x: "f32[6, 2]", ids: "i32[7]", weights: "f32[2]"}
      - args: {x: "f32[6, 3]", ids: "i32[6]", weights: "f32[3]"}
  same:
    function: jax.numpy:flip
    signatures:
      - matrix: {dtype: [bf16, f16, f8e4m3fn, i8, i32, u8, u16, u32, bool]}
        args: {m: "dtype[4]"}
