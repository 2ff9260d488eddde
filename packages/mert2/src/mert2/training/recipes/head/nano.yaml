# A head for a small generator, on a CPU. Every value is chosen.
save_every: 250
model:
  sizes:
    hidden_size: 96
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    window_frames: 64
    codebook_size: 256  # It must be the generator's.
  optimisation:
    learning_rate: 3e-3
    warmup_steps: 20
    final_learning_rate: 1e-4
    weight_decay: 0.05
data:
  batch_size: 16
trainer:
  max_steps: 1000
  gradient_clip_val: 1.0
