# A small model for the songs of `yue2 corpus`, on a CPU that multiplies bfloat16. All of this is chosen.
# The shipped model had --trainer.devices 2, and so two rows in a step.
save_every: 400
keep_optimiser: true
model:
  context: 3200
  mixture: {full: 1, no_planning: 0, no_codes: 0, direct: 0, melody_only: 0.15, drop_both: 0.02, time_mean: 0.8, time_spread: 1.2}
  guide: {weight: 0.04, layer: 3}
  optimisation: {muon: true, learning_rate: 2.0e-3, final_learning_rate: 3.0e-5, weight_decay: 0.02}
trainer: {max_steps: 800, gradient_clip_val: 1.0, precision: bf16-mixed}
