kernels:
  cube:
    function: training:cube
    grad: x
    signatures:
      - args: {x: "f32[2, 3]"}
  mixed:
    function: training:mixed
    grad: [x, w]
    signatures:
      - args: {x: "f32[2, 3]", w: "f32[3]", shift: "f32[]", steps: "i32[]"}
  noisy:
    function: training:noisy
    grad: x
    signatures:
      - args: {x: "f32[2, 3]", seed: "i32[]"}
  no_inputs:
    function: conventions:no_inputs
    signatures:
      - static: {value: 3}
