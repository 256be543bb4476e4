enable_modelarts: False
device_target: Ascend
model_name: alexnet
dataset_name: imagenet
ckpt_path: /data/checkpoints
ckpt_file: /data/checkpoints/last.ckpt
batch_size: 64
epoch_size: 150
learning_rate: 0.04
lr: 0.5  # the script does not read this one
weight_decay: 0.0002
loss_scale: 512
is_dynamic_loss_scale: 0
---
loss_scale: "Help text, in a second document"
---
device_target: [Ascend, GPU]
