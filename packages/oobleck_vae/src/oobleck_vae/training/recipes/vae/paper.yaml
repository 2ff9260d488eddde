# The paper gives the network and says that its training follows Stable Audio Open. It gives no losses, weights or
# schedule, so each line marked "chosen" holds the value in stable-audio-tools unless it says otherwise.
# Assumes 32 cards: 128 crops a step.
save_every: 10000 # chosen
model:
  network:
    channels: 64
    c_mults: [1, 2, 4, 8, 16, 32]
    strides: [2, 2, 4, 4, 5, 6]
    latent_dim: 64
  crop_frames: 34 # chosen: 65,216 samples, the nearest to 65,536
  fft_sizes: [2048, 1024, 512, 256, 128, 64, 32] # chosen
  loss_weights:
    sum_difference: 1.0 # chosen
    left_right: 1.0 # chosen: 0.5 for each side
    adversarial: 0.1 # chosen
    feature_matching: 5.0 # chosen
    kl: 1.0e-4 # chosen
  discriminator:
    from_step: 0 # chosen
    filters: 64 # chosen
    fft_sizes: [2048, 1024, 512, 256, 128] # chosen
  optimisation:
    learning_rate: 1.5e-4 # chosen
    discriminator_rate: 2.0 # chosen: 3e-4
    warmup_steps: 1000 # chosen
    decay_steps: 200000 # chosen
    betas: [0.8, 0.99] # chosen
    weight_decay: 1.0e-3 # chosen
    ema_decay: 0.9999 # chosen
data:
  batch_size: 4 # chosen
  workers: 4 # chosen here
trainer:
  max_steps: 500000 # chosen here
  precision: 32-true # chosen here: bfloat16 samples would hold noise at about −50 dB
  strategy: fsdp
