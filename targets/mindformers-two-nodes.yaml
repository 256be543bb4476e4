# A mindformers pre-training job on two servers of eight cards, judged by its loss curve.
# Copy this file beside your mindformers checkout, which must be at the same path on both servers, and run it with
# `--address` on a Ray cluster that holds them.
name: pretrain-16-cards
reference:
  metric: loss
  take: curve                # a large model has no accuracy yet: score the mean error against the GPU's loss
  tolerance: 1%
  log: [gpu.log]             # same data order, same seed and same global batch as the trials
trial:
  # Runs once on each node. The launcher puts its ranks in the background and returns, so read their files and wait.
  command: >-
    bash scripts/msrun_launcher.sh "run_mindformer.py --config {config} --run_mode train --use_parallel True"
    16 {devices} {master_addr} {port} {node_rank} {out}/msrun False 600
  workdir: mindformers
  config: pretrain.yaml      # your own; its base_config files are followed
  stack: mindformers
  nodes: 2
  resources: {NPU: 8}        # on each node
  wait: all
  log:
    files: ["{out}/msrun/worker_15.log"]    # only the last pipeline stage has a real loss
  # A fault at step 20,000 need not be replayed from step 0. These runs only reject recipes.
  # from_checkpoint: {args: --load_checkpoint /data/step-19000 --resume_training True, until: 21000}
  cleanup: ["{out}/checkpoint*/**/*.safetensors", "{out}/checkpoint*/**/*.ckpt"]
search: mindformers
budget: {trials: 12, device_hours: 20000, min_free_gb: 500}
