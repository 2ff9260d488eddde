# For the released model on one card. The paper has no fine-tuning, so all of this is chosen.
save_every: 100
model:
  experts: both
  adapters: {rank: 32, alpha: 32}
  mixture: {full: 3, no_planning: 1, no_codes: 0, direct: 0}  # The tasks that make songs.
  optimisation:
    {learning_rate: 1.0e-4, warmup_steps: 20, final_learning_rate: 1.0e-5, activation_checkpointing: true}
data: {batch_size: 1}
trainer: {max_steps: 1000, gradient_clip_val: 1.0, precision: bf16-mixed, log_every_n_steps: 10}
