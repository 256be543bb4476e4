# mindcv's coat_tiny on ImageNet, on one server of eight cards.
# Copy this file beside your mindcv checkout, and put in your own data folder and GPU result.
name: coat-tiny
reference:
  metric: Top_1_Accuracy
  mode: max
  value: 78.3                # an example: use what your GPU run reached
  tolerance: 0.3
  take: best                 # papers quote the best epoch
  # log: [gpu.log]           # with the GPU run's log, a trial that falls behind it is stopped early
  # config: timm-args.yaml   # with its config, `autotune check` compares batch, LR and schedule first
  # devices: 8
trial:
  # Without --join=True, msrun returns while training goes on. Each trial has its own port and log folder.
  command: >-
    msrun --worker_num {devices} --local_worker_num {devices} --master_port {port} --log_dir {out}/msrun --join=True
    python train.py --config {config} --data_dir /data/imagenet --val_while_train True
  workdir: mindcv
  config: mindcv/configs/coat/coat_tiny_ascend.yaml
  stack: mindcv              # knows the knobs, the log lines and where checkpoints go
  resources: {NPU: 8}
  log:
    files: ["{out}/msrun/worker_0.log"]
  cleanup: ["{out}/*.ckpt"]  # of losing trials only
search: mindcv
budget: {trials: 20, device_hours: 8000}
