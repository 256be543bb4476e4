# A down-sampler with an MS-SSIM loss that trains well in fp32, and turns NaN in fp16.
# For Ascend: set `device: Ascend` in config.yaml, and `resources: {NPU: 1}` here.
name: downsampler

reference:
  metric: ms_ssim
  mode: max
  tolerance: 0.02
  # Real fp32 runs. To remake them:
  #   for s in 101 102 103; do python train.py amp_level=O0 seed=$s > reference/fp32-seed$s.log; done
  log: [reference/fp32-seed101.log, reference/fp32-seed102.log, reference/fp32-seed103.log]

trial:
  command: python train.py --config {config}
  config: config.yaml
  resources: {CPU: 1}
  steps: 100
  env: {OMP_NUM_THREADS: "1"}
  knobs:
    amp_level: {key: amp_level}
    fp32_ops: {key: fp32_ops}
    loss_scale: {key: loss_scale}
    lr: {key: lr}
    warmup: {key: warmup}
    seed: {key: seed}
  log:    # for the reference's logs; trials report through autotune_kit
    step: 'step (\d+)'
    loss: 'loss (\S+)'
    metric: 'ms_ssim (\S+)'

search:
  amp_level: {choices: [O0, O2]}
  fp32_ops: auto    # the kit's probe names the candidates
  loss_scale: {choices: [1, 1024, dynamic]}
  lr: {low: 4.0e-4, high: 0.08, log: true}
  warmup: {choices: [0, 20, 50]}

budget: {trials: 30}
