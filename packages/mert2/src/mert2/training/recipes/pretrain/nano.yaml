# Stage 1, foundation pretraining, for a CPU. Every setting is chosen.
save_every: 500
model:
  config:
    hidden_size: 96
    intermediate_size: 192
    num_hidden_layers: 3
    num_attention_heads: 2
    conv_depthwise_kernel_size: 63  # From the edges of its window, a transcriber's frame can tell its own time.
    num_mel_bins: 96
    subsampling_channels: [96, 96, 96]
    subsampling_depths: [1, 1, 1]
  hearing:
    highest_hertz: 2400
    floor_db: -55
  max_seconds: 2
  masking:
    span_seconds: 0.08
    share: 0.4
    noise: 0.001  # Below the floor: a masked span is silent.
  optimisation:
    learning_rate: 3.0e-3
    final_learning_rate: 1.0e-4
    warmup_steps: 20
    muon: true
data:
  batch_size: 8
trainer:
  max_steps: 400
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 50
