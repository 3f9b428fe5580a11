targets: cpu
kernels:
  add:
    function: pickled_kernels:add
    signatures: {args: {x: "f32[8, 128]", y: "f32[8, 128]"}}
  masked_attention:
    function: pallas_aot.stock:masked_attention
    grad: []
    signatures:
      args: {q: "f32[1, 1, 8, 16]", k: "f32[1, 1, 8, 16]", v: "f32[1, 1, 8, 16]", spans: "i32[1, 3, 8]", key_segments: "i32[1, 8]"}
