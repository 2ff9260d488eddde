# The paper has no such head. These are the sizes of the community's, and the optimiser of its published trainer.
# It assumes a global batch of 32 windows, which one card holds.
save_every: 500
model:
  sizes:
    hidden_size: 512
    intermediate_size: 2048
    num_hidden_layers: 8
    num_attention_heads: 8
    window_frames: 512
    codebook_size: 32768
  dropout: 0.2
  optimisation:
    learning_rate: 3e-4
    warmup_steps: 200
    final_learning_rate: 0.0
    betas: [0.9, 0.95]
    weight_decay: 0.05
data:
  batch_size: 32
  workers: 2  # chosen
trainer:
  max_steps: 20000  # chosen
  precision: bf16-mixed
  strategy: fsdp  # chosen
  gradient_clip_val: 1.0
