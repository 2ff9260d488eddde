# Stage 3, supervised fine-tuning, for a CPU. Every setting is chosen.
save_every: 1000
model:
  max_seconds: 2
  weights:
    lyrics: 0.0  # Nano's songs have no words.
    mel: 3.0
    chroma: 1.0
    linear_mel: true
  optimisation:
    learning_rate: 3.0e-3
    final_learning_rate: 1.0e-4
    warmup_steps: 20
    muon: true
data:
  batch_size: 8
trainer:
  max_steps: 600
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 50
