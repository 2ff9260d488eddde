# Laid over `nano`, for a finished model that goes on with the songs of `yue2 corpus --any-length`. All of this is chosen.
save_every: 100
model:
  mixture: {no_codes: 0, phrase_bars: 4}  # Else it would plan cut tunes too, and miscount their bars.
  optimisation: {learning_rate: 1.2e-3, warmup_steps: 8, final_learning_rate: 3.0e-5, decay_steps: 500}
trainer: {max_steps: 500}
