# For nano, or another small model, on a CPU. All of this is chosen.
save_every: 100
model:
  start: nano
  experts: both
  dtype: float32
  adapters: {rank: 8, alpha: 16}
  mixture: {full: 3, no_planning: 1, no_codes: 0, direct: 0}
  optimisation: {learning_rate: 2.0e-3, warmup_steps: 10, final_learning_rate: 1.0e-4}
data: {batch_size: 2}
trainer: {max_steps: 300, gradient_clip_val: 1.0, log_every_n_steps: 10}
