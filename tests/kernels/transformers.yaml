x-masks: &masks {spans: "i32[4, 3, 32]", key_segments: "i32[4, 32]"}
x-grouped: &grouped {<<: *masks, q: "f32[4, 4, 32, 16]", k: "f32[4, 2, 32, 16]", v: "f32[4, 2, 32, 16]"}
kernels:
  masked_attention:
    function: pallas_aot.stock:masked_attention
    signatures:
      - matrix: {cap: [null, 0.5]}
        args: *grouped
        static: {scale: 0.25, soft_cap: $cap}
  gmm:
    function: pallas_aot.stock:gmm
    signatures:
      - {args: {lhs: "f32[256, 72]", rhs: "f32[4, 80, 72]", group_sizes: "i32[4]"}, static: {transpose_rhs: true}}
      - {args: {lhs: "f32[256, 40]", rhs: "f32[4, 72, 40]", group_sizes: "i32[4]"}, static: {transpose_rhs: true}}
  take_rows:
    function: pallas_aot.stock:take_rows
    signatures:
      - args: {rows: "f32[128, 72]", index: "i32[128]"}
