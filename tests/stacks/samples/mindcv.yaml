# A small classifier, in mindcv's flat layout.
distribute: True
val_while_train: True
model: "tiny_net"
batch_size: 32
epoch_size: 100
ckpt_save_dir: "./ckpt"
opt: "adamw"
weight_decay: 0.05
scheduler: "cosine_decay"
lr: 0.002
min_lr: 0.000001
warmup_epochs: 4
decay_epochs: 96
ema: True
ema_decay: 0.9998
amp_level: "O2"
loss_scale_type: "fixed"
loss_scale: 512.0  # found by hand
