save_every: 10
model:
  optimisation: {learning_rate: 3e-2, warmup_steps: 3, final_learning_rate: 1e-3, weight_decay: 0.01}
data: {batch_size: 4}
trainer: {max_steps: 100, gradient_clip_val: 1.0, accelerator: cpu}
