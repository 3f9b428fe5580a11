targets:
  - torch_xla: "2.9"
    tpu: [v5e, v6e]
  - cpu

kernels:
  # `pallas-aot record -- python train.py` would find such signatures by itself. Every smaller call is padded to one.
  masked_attention:
    function: pallas_aot.stock:masked_attention
    grad: [q, k, v]
    signatures:
      - matrix:
          length: [32, 128]
        args:
          q: f32[4, 9, length, 64]
          k: f32[4, 3, length, 64]
          v: f32[4, 3, length, 64]
          spans: i32[4, 3, length]
          key_segments: i32[4, length]
        static:
          scale: 0.125
