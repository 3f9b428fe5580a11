kernels:
  half: {function: invalid:half, signatures: {args: {x: "f16[16, 128]"}}}
  reshape: {function: invalid:reshape, signatures: {args: {x: "f32[8, 300]"}}}
  unaligned: {function: invalid:unaligned, signatures: {args: {x: "f32[8, 512]", start: "i32[1]"}}}
  huge: {function: invalid:corner, signatures: {args: {x: "f32[6144, 4096]"}}}
  allowed: {function: invalid:corner, signatures: {args: {x: "f32[6144, 4096]"}, static: {limit: 104857600}}}
  scalars: {function: invalid:scalars, signatures: {args: {table: "i32[300000]"}}}
  argmax: {function: invalid:argmax, signatures: {args: {x: "f32[8, 128]"}}}
