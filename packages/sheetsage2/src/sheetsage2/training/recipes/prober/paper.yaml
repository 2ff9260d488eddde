# SheetSage2-Prober (§3.2 and appendix B.3). The paper gives its adapters' kind and its window, and no sizes.
# With 16 cards a step has 16 windows.
save_every: 1000  # chosen
model:
  start: m-a-p/MERT-v2-FullSong  # chosen: the transcriber's encoder
  sizes:
    hidden_size: 512  # chosen
    melody_layers: 4  # chosen
    window_seconds: 300.0
  adapters:
    rank: 64  # chosen: as in the released transcriber
    alpha: 128.0  # chosen
  optimisation:
    learning_rate: 3.0e-4  # chosen
    warmup_steps: 1000  # chosen
    final_learning_rate: 1.0e-5  # chosen
    betas: [0.9, 0.98]  # chosen
    weight_decay: 0.01  # chosen
    activation_checkpointing: true  # chosen
data:
  batch_size: 1  # chosen
  workers: 2  # chosen
trainer:
  max_steps: 50000  # chosen
  precision: bf16-mixed  # chosen
  gradient_clip_val: 1.0  # chosen
  strategy: fsdp
  log_every_n_steps: 50
