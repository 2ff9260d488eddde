# SheetSage2-AR (§3.2 and appendix B.3). The sizes are the released checkpoint's; the paper gives no optimiser.
# With 64 cards a step has 64 windows, and the run makes about 14 passes over the paper's 441,094 recordings.
save_every: 2000  # chosen
model:
  start: m-a-p/MERT-v2-FullSong
  sizes:
    hidden_size: 512
    intermediate_size: 2048
    decoder_layers: 6
    num_attention_heads: 8
    input_audio_length: 300.0
    time_hz: 100
    max_output_seq_len: 5120
  adapters:
    rank: 64
    alpha: 128.0
  optimisation:
    learning_rate: 3.0e-4  # chosen
    warmup_steps: 2000  # chosen
    final_learning_rate: 1.0e-5  # chosen
    betas: [0.9, 0.98]  # chosen
    weight_decay: 0.01  # chosen
    activation_checkpointing: true  # chosen
data:
  batch_size: 1  # chosen
  workers: 2  # chosen
trainer:
  max_steps: 100000  # chosen
  precision: bf16-mixed  # chosen
  gradient_clip_val: 1.0  # chosen
  strategy: fsdp
  log_every_n_steps: 50
