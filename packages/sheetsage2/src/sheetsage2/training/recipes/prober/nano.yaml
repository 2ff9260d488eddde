# A small Prober for a CPU, with windows of six seconds. Everything here is chosen.
save_every: 1000
model:
  sizes:
    hidden_size: 96
    melody_layers: 2
    window_seconds: 6.0
  adapters:  # An encoder that is trained whole learns the beats first, and is then slow to hear chords.
    rank: 16
    alpha: 16.0
  optimisation:
    learning_rate: 3.0e-3
    warmup_steps: 30
    final_learning_rate: 1.0e-4
    betas: [0.9, 0.98]
    weight_decay: 0.01
data:
  batch_size: 4
trainer:
  max_steps: 3000
  gradient_clip_val: 1.0
  log_every_n_steps: 100
