# Table 15, first row. The global batch is 256 rows: 64 cards, each with one row, four times over.
save_every: 1000
model:
  text_tokenizer: m-a-p/YuE2-3B
  context: 16384
  mixture:  # chosen: the paper mixes its tasks only in the later phases
    {full: 1, no_planning: 1, no_codes: 0, direct: 0, melody_only: 0.25, drop_style: 0.05, drop_lyrics: 0.05, drop_both: 0.1}
  optimisation:
    learning_rate: 1.0e-4
    warmup_steps: 5000
    final_learning_rate: 1.0e-5
    decay_steps: 95000
    betas: [0.9, 0.98]
    weight_decay: 0.05
    activation_checkpointing: true  # chosen
data: {batch_size: 1, workers: 2}
trainer: {max_steps: 60000, accumulate_grad_batches: 4, gradient_clip_val: 1.0, precision: bf16-mixed, strategy: fsdp}
