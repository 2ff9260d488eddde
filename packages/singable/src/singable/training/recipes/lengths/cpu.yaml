# The first stage of the shipped adapter, for one CPU core. Every value is chosen.
save_every: 300
model:
  adapters: {rank: 12, alpha: 12}
  min_count: 10
  paragraphs: 8
  optimisation: {learning_rate: 1.2e-3, warmup_steps: 40, final_learning_rate: 1.0e-4, betas: [0.9, 0.98]}
trainer: {max_steps: 1100, gradient_clip_val: 1.0, log_every_n_steps: 50, limit_val_batches: 12}
