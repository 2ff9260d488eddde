# Stage 2, causal adaptation, for a CPU. Every setting is chosen.
save_every: 500
model:
  max_seconds: 2
  masking:
    span_seconds: 0.08
    share: 0.4
    noise: 0.001  # Below the floor: a masked span is silent.
  optimisation:
    learning_rate: 1.0e-3
    final_learning_rate: 1.0e-4
    warmup_steps: 10
    muon: true
data:
  batch_size: 8
trainer:
  max_steps: 50
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 50
