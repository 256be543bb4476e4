# A PyTorch classifier that loses a third of its accuracy in fp16, with no NaN and no overflow flag to show for it.
# For a card: add `DEVICE: npu` (or cuda) to `env`, and set `resources: {NPU: 1}` (or GPU).
name: vibration

reference:
  metric: accuracy
  mode: max
  tolerance: 0.03
  # Real fp32 runs. To remake them, empty reference/ and run:
  #   for s in 101 102 103; do
  #     AUTOTUNE_RECIPE="{\"amp_level\": \"O0\", \"seed\": $s}" AUTOTUNE_EVENTS=reference/fp32-seed$s.jsonl python train.py
  #   done
  log: [reference/fp32-seed101.jsonl, reference/fp32-seed102.jsonl, reference/fp32-seed103.jsonl]

trial:
  command: python train.py
  stack: kit
  resources: {CPU: 1}
  steps: 60
  env: {OMP_NUM_THREADS: "1"}
  start: {amp_level: O2, fp32_ops: [], loss_scale: 128, lr: 0.006, warmup: 5}

search:
  amp_level: {choices: [O0, O2]}
  fp32_ops: auto
  loss_scale: {choices: [1, 128, dynamic]}
  lr: {low: 6.0e-4, high: 0.02, log: true}
  warmup: {choices: [0, 5, 20]}
