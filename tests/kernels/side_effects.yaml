x-signatures: &signatures {args: {x: "f32[32, 128]"}}
kernels:
  one_output: {function: side_effects:one_output, signatures: *signatures}
  two_outputs: {function: side_effects:two_outputs, signatures: *signatures}
  no_output: {function: side_effects:no_output, signatures: *signatures}
  constant_input: {function: side_effects:constant_input, signatures: *signatures}
  in_loop: {function: side_effects:in_loop, signatures: *signatures}
  beside_shard_map:
    function: side_effects:beside_shard_map
    signatures: {<<: *signatures, matrix: {size: [1, 4]}, static: {mesh: {mesh: {x: $size}}}}
