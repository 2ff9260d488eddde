# Stage 2-FS, full-song adaptation (§3.1, B.1). On 32 cards a step sees 32 songs.
save_every: 2000  # chosen
model:
  min_seconds: 30
  max_seconds: 360
  masking:  # chosen
    span_seconds: 0.4
    share: 0.6
    noise: 0.1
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
  max_steps: 50000
  precision: bf16-mixed
  gradient_clip_val: 1.0
  strategy: fsdp
