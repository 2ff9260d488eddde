# A small model for a CPU. All of this is chosen. The two tasks without codes make no songs, so they are left out.
save_every: 500
model:
  context: 4096
  mixture: {full: 7, no_planning: 1, no_codes: 0, direct: 0}
  optimisation: {learning_rate: 2.0e-3, warmup_steps: 200, final_learning_rate: 1.0e-3, weight_decay: 0.05}
trainer: {max_steps: 10000, gradient_clip_val: 1.0}
