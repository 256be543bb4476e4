system:
  distribute: True
  amp_level: O2
  seed: 7
  drop_overflow_update: False
common:
  batch_size: &batch 24
model:
  resume: False
scheduler:
  scheduler: warmup_cosine_decay
  lr: 0.002
  warmup_epochs: 4
  decay_epochs: 36
  num_epochs: 40
optimizer:
  opt: adamw
  weight_decay: 0.01
loss_scaler:
  type: static
  loss_scale: 512
train:
  ckpt_save_dir: ./reader
  ema: True
  loader:
    batch_size: *batch
