# §4.1, for one 24 GB card and half a million paragraphs. The paper trains all of BART, and decays linearly.
save_every: 5000 # chosen
model:
  adapters: {rank: 64, alpha: 64} # chosen
  min_count: 20 # chosen
  paragraphs: 48
  optimisation: {learning_rate: 2.0e-4, warmup_steps: 2500, final_learning_rate: 0.0}
data: {workers: 4} # chosen
trainer:
  max_steps: 162000 # 15 epochs
  precision: bf16-mixed # chosen
  gradient_clip_val: 1.0 # chosen
