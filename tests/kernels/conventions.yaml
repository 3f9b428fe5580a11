x-two: &two
  - args: {x: "f32[8, 128]", y: "f32[8, 128]"}
x-one: &one
  - args: {x: "f32[8, 128]"}
kernels:
  subtract: {function: conventions:subtract, signatures: *two}
  swapped: {function: conventions:swapped, signatures: *two}
  interpreted: {function: conventions:interpreted, signatures: *two}
  flagged: {function: conventions:flagged, signatures: *two}
  plain: {function: conventions:plain, signatures: *one}
  chip: {function: conventions:chip, signatures: *one}
  blocked:
    function: conventions:blocked
    signatures:
      - matrix: {rows: [16, 64]}
        args: {x: "f32[rows, 256]", y: "f32[rows, 256]"}
  pipelined:
    function: conventions:pipelined
    reference: conventions:pipelined_reference
    signatures:
      - args: {x: "f32[32, 128]", y: "f32[32, 128]"}
  copy:
    function: conventions:copy
    signatures:
      - matrix:
          dtype: [bf16, f32, f16, f8e4m3fn, f8e5m2, i8, i16, i32, u8, u16, u32, bool]
        args: {x: "dtype[32, 128]"}
  update:
    function: conventions:update
    signatures:
      - args: {cache: "f32[6, 8, 128]", rows: "f32[3, 8, 128]", slots: "i32[3]", count: "i32[]"}
  nested:
    function: conventions:nested
    signatures:
      - args:
          pair: ["f32[8, 128]", "f32[8, 128]"]
          named: {b: "f32[8, 128]", a: "f32[8, 128]", c: null}
          unused: i32[]
          absent: null
  scaled:
    function: conventions:scaled
    signatures:
      - matrix: {factor: [1, 1.0, true, 0.0, -0.0]}
        args: {x: "f32[8, 128]"}
        static: {factor: $factor}
      - args: {x: "f32[8, 128]", more: ["f32[8, 128]"]}
        static: {dtype: {dtype: bf16}, axes: [1, 2], note: $$5, bonus: 3}
  three:
    function: conventions:three
    signatures:
      - args: {q: "f32[8, 128]", k: "f32[8, 128]", v: "f32[8, 128]"}
        static: {causal: true}
  no_inputs:
    function: conventions:no_inputs
    signatures:
      - static: {value: 3}
