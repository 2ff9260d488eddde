# Multi-view target synthesis (§3.1, B.1). On 8 cards a step sees 64 crops.
save_every: 2000  # chosen
model:
  intermediate_size: 2048
  hidden_size: 1024
  levels: 4
  codebook_size: 16384
  commitment: 0.25  # chosen
  max_seconds: 30  # chosen
  optimisation:  # chosen
    learning_rate: 3.0e-4
    final_learning_rate: 1.0e-5
    warmup_steps: 1000
    betas: [0.9, 0.98]
    weight_decay: 0.01
    activation_checkpointing: false
data:  # chosen
  batch_size: 8
  workers: 2
trainer:  # chosen
  max_steps: 100000
  precision: bf16-mixed
  gradient_clip_val: 1.0
  strategy: fsdp
