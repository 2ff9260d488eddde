# A small transcriber for a CPU. Everything here is chosen.
save_every: 1000
model:
  sizes:
    hidden_size: 128
    intermediate_size: 256
    decoder_layers: 3
    num_attention_heads: 4
    input_audio_length: 4.8  # Windows then lie a whole number of frames apart.
    time_hz: 25  # A time token for each frame of the encoder.
    max_output_seq_len: 192
  embedding_std: 0.08
  adapters: null  # A small encoder knows too little to stay frozen.
  alignment_weight: 0.2
  facts_weight: 0.2
  augmentation:
    gain_db: 9
    noise: 0.06
    bleed: 0.15
  optimisation:
    muon: true
    learning_rate: 3.0e-3
    warmup_steps: 50
    final_learning_rate: 5.0e-5
    betas: [0.9, 0.98]
    weight_decay: 0.03
data:
  batch_size: 6
trainer:
  max_steps: 4000
  precision: bf16-mixed
  gradient_clip_val: 1.0
  log_every_n_steps: 100
