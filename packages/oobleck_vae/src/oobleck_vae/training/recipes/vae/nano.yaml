# A narrow VAE with the released strides and latents, for the songs of `yue2 corpus` on a CPU. Every value is chosen.
save_every: 500
model:
  network: {channels: 2, c_mults: [1, 2, 4, 8, 32, 96], latent_dim: 64}
  filter_bank_crops: 400
  crop_frames: 32
  aligned_crops: true
  fft_sizes: [2048]
  loss_weights: {waveform_l2: 1000.0, kl: 3.0e-3, sum_difference: 0.0, left_right: 0.0}
  discriminator: {from_step: null, filters: 8, fft_sizes: [1024, 256]}
  optimisation: {learning_rate: 8.0e-4, warmup_steps: 50, final_learning_rate: 1.0e-5, ema_decay: 0.98}
data: {batch_size: 2}
trainer: {max_steps: 1600, gradient_clip_val: 10.0, log_every_n_steps: 50}
