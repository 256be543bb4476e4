# The down-sampler as it was ported to Ascend: the GPU's settings, with mixed precision turned on.
device: CPU            # or Ascend
seed: 0

channels: 8
crop: 20
batch_size: 16
steps: 100

lr: 0.04
warmup: 20             # steps
clip_norm: 0.2

amp_level: O2
loss_scale: 1          # a number, or dynamic
loss_scale_start: 1024 # of a dynamic scale
fp32_ops: []           # cells kept in fp32, by path, pattern or class
