# For mindcv's train.py. At this fixed scale the gradients overflow.
model: mobilenet_v1_025
in_channels: 1
num_classes: 10
mode: 0
seed: 42

dataset: mnist
data_dir: data
val_split: test
image_resize: 32
num_parallel_workers: 1
num_samples: 1280
batch_size: 64
epoch_size: 3
dataset_sink_mode: false

opt: momentum
lr: 0.05
weight_decay: 0.0001
warmup_epochs: 0
decay_epochs: 3

val_while_train: true
val_interval: 2
log_interval: 8
ckpt_save_interval: 100

amp_level: O2
loss_scale_type: fixed
loss_scale: 65536.0
