# Stage 4, semantic quantization (§3.3, B.1). On 32 cards a step sees 32 songs.
save_every: 2000  # chosen
model:
  quantizer_layer: 14
  codebook_size: 32768
  codebook_dim: 32
  gate_steps: 5000
  frozen_steps: 20000
  anchors: 2048
  max_seconds: 360
  weights:  # chosen
    lyrics: 1.0
    mel: 1.0
    chroma: 1.0
  optimisation:  # chosen
    learning_rate: 1.0e-4
    final_learning_rate: 1.0e-5
    warmup_steps: 2000
    betas: [0.9, 0.98]
    weight_decay: 0.01
    activation_checkpointing: true
data:  # chosen
  batch_size: 1
  workers: 2
trainer:  # chosen
  max_steps: 100000
  precision: bf16-mixed
  gradient_clip_val: 1.0
  strategy: fsdp
