# Stage 4, semantic quantization, for a CPU. Every setting is chosen.
save_every: 1000
model:
  quantizer_layer: 3  # The last. With no layer above to gather a context, each code must describe its own frame.
  codebook_size: 256
  codebook_dim: 32
  clustered_start: true
  gate_steps: 20
  frozen_steps: 50
  anchors: 512
  max_seconds: 4
  weights:
    lyrics: 0.0  # Nano's songs have no words.
    mel: 0.06  # Small beside the commitment, which then keeps the features near their entries.
    chroma: 0.02
    linear_mel: true
  optimisation:
    learning_rate: 1.0e-4
    final_learning_rate: 1.0e-5
    warmup_steps: 20
    muon: true
data:
  batch_size: 8
trainer:
  max_steps: 100
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 50
