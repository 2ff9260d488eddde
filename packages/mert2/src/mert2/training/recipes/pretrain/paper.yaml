# Stage 1, foundation pretraining (§3.1, B.1). On 32 cards a step sees 256 crops.
save_every: 2000  # chosen
model:
  config:
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16
    conv_depthwise_kernel_size: 31
    num_mel_bins: 128
    subsampling_channels: [128, 512, 1024]  # As released.
    subsampling_depths: [3, 4, 5]  # As released.
  max_seconds: 30
  masking:  # chosen
    span_seconds: 0.4
    share: 0.6
    noise: 0.1
  optimisation:  # chosen
    learning_rate: 3.0e-4
    final_learning_rate: 1.0e-5
    warmup_steps: 10000
    betas: [0.9, 0.98]
    weight_decay: 0.01
    activation_checkpointing: false
data:  # chosen
  batch_size: 8
  workers: 2
trainer:  # chosen
  max_steps: 400000
  precision: bf16-mixed
  gradient_clip_val: 1.0
  strategy: fsdp
