# Targets from the teachers cqt and mel, for a CPU. Every setting is chosen.
save_every: 500
model:
  intermediate_size: 128
  hidden_size: 32
  levels: 4
  codebook_size: 128
  max_seconds: 1
  optimisation:
    learning_rate: 3.0e-3
    final_learning_rate: 1.0e-4
    warmup_steps: 20
data:
  batch_size: 32
trainer:
  max_steps: 300
  gradient_clip_val: 1.0
  log_every_n_steps: 50
