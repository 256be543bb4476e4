# ModelZoo's AlexNet on ImageNet. Its train.py never evaluates, so eval.py scores each finished trial.
# Copy this file beside your checkout of mindspore/models, and put in your own data folders and GPU result.
name: alexnet
reference:
  metric: top_1_accuracy
  mode: max
  value: 0.57                # an example; eval.py prints a fraction, not a percentage
  tolerance: 0.005
trial:
  # The repo's run_distribution_ascend.sh fixes cards 0-7 and deletes its last run, so train.py is started directly.
  command: >-
    msrun --worker_num {devices} --local_worker_num {devices} --master_port {port} --log_dir {out}/msrun --join=True
    python train.py --config_path {config} --data_path /data/imagenet/train --ckpt_path {out}/ckpt
  workdir: models/research/cv/Alexnet
  config: models/research/cv/Alexnet/config_imagenet.yaml
  stack: modelzoo
  resources: {NPU: 8}
  env: {RANK_SIZE: "8"}      # the script counts its cards by this
  log:
    files: ["{out}/msrun/worker_0.log"]
  evaluate:
    command: python eval.py --config_path {config} --data_path /data/imagenet/val --ckpt_path {checkpoint}
    checkpoint: "{out}/ckpt_0/*.ckpt"    # the script adds the rank to the folder's name; the newest file is scored
    metric: "'top_1_accuracy': (?:np.float64\\()?([\\d.]+)"
  cleanup: ["{out}/ckpt_*/*.ckpt"]
# The amp level and the warm-up are in the script's code. So is the seed: to have an answer confirmed, give the script
# a `seed` key, or the verdict is `inconclusive`.
search:
  loss_scale: {choices: [1, 128, 1024, 8192, dynamic]}
  lr: {low: 0.1, high: 3, log: true, relative: true}
budget: {trials: 15}
