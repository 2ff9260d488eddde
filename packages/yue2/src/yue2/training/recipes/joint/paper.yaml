# Table 15, second row. The global batch is 256 rows: 64 cards, each with one row, four times over.
save_every: 1000
model:
  context: 24576
  mixture:
    full: 1
    no_planning: 1
    no_codes: 1
    direct: 1
    melody_only: 0.25  # chosen
    drop_style: 0.05  # chosen
    drop_lyrics: 0.05  # chosen
    drop_both: 0.1  # chosen
  optimisation:
    learning_rate: 3.0e-4
    warmup_steps: 5000
    final_learning_rate: 1.0e-4
    decay_steps: 150000
    betas: [0.9, 0.95]
    weight_decay: 0.1
    activation_checkpointing: true  # chosen
data: {batch_size: 1, workers: 2}
trainer: {max_steps: 40000, accumulate_grad_batches: 4, gradient_clip_val: 1.0, precision: bf16-mixed, strategy: fsdp}
