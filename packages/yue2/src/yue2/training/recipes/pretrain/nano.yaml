# A small model for the songs of `yue2 corpus`, on a CPU that multiplies bfloat16. All of this is chosen.
save_every: 400
model:
  text_tokenizer: 512
  context: 2000
  unit_scale: true
  sizes:
    hidden_size: 192
    num_hidden_layers: 7
    num_attention_heads: 3
    num_key_value_heads: 3
    head_dim: 64
    intermediate_size: 320
    rope_theta: 10000
    max_position_embeddings: 8192
    max_latent_frames: 1536
    code_repetition_penalty: 1  # A held note repeats its code.
    wordless: true
    whole_song_flow: true  # The guide teaches it so.
    tempos: [75, 125]
  mixture: {full: 1, no_planning: 0, no_codes: 0, direct: 0, melody_only: 0.15, drop_both: 0.02}
  guide: {weight: 0.25, layer: 3}
  optimisation: {muon: true, learning_rate: 4.0e-3, warmup_steps: 30, final_learning_rate: 1.5e-3, weight_decay: 0.02}
trainer: {max_steps: 1200, gradient_clip_val: 1.0, precision: bf16-mixed}
