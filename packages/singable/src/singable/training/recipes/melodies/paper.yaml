# §4.1, for one 24 GB card and 47,000 paragraphs. The paper trains all of BART.
save_every: 1000 # chosen
model:
  adapters: {rank: 64, alpha: 64} # chosen
  min_count: 20 # chosen
  paragraphs: 48
  optimisation: {learning_rate: 1.0e-4, warmup_steps: 200}
data: {workers: 4} # chosen
trainer:
  max_steps: 9800 # 10 epochs
  precision: bf16-mixed # chosen
  gradient_clip_val: 1.0 # chosen
