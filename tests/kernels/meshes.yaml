x-sizes: &sizes {size: [1, 2]}
x-mesh: &mesh {mesh: {mesh: {data: $size, model: $size}}}
kernels:
  matmul:
    function: meshes:matmul
    grad: [x, w]
    signatures: {matrix: *sizes, args: {x: "f32[256, 256]", w: "f32[256, 128]"}, static: *mesh}
  places:
    function: meshes:places
    signatures: {matrix: *sizes, args: {x: "f32[32, 128]"}, static: *mesh}
  picked:
    function: meshes:picked
    signatures: {args: {x: "f32[32, 128]", rows: "i32[4]"}, static: {mesh: {mesh: {data: 2, model: 2}}}}
  shifted:
    function: meshes:shifted
    cpu: skip
    signatures:
      matrix: {mesh: [{mesh: {ring: 1}}, {mesh: {ring: 4}}]}
      args: {x: "f32[32, 128]"}
      static: {mesh: $mesh}
