# The second stage of the shipped adapter, for one CPU core. Every value is chosen.
save_every: 100
model:
  adapters: {rank: 12, alpha: 12}
  min_count: 10
  paragraphs: 8
  optimisation: {learning_rate: 7.0e-4, warmup_steps: 15, final_learning_rate: 5.0e-5, betas: [0.9, 0.98]}
trainer: {max_steps: 200, gradient_clip_val: 1.0, log_every_n_steps: 20}
