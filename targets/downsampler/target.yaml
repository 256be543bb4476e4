# A down-sampler with an MS-SSIM loss that trains well in fp32. In fp16 its loss falls, and then rises.
# Its script knows nothing of autotune. For Ascend, add `--device Ascend` to the command, and `resources: {NPU: 1}`.
name: downsampler

reference:
  metric: ms_ssim
  mode: max
  tolerance: 0.01
  # Real fp32 runs. To remake them:
  #   for s in 101 102 103; do python train.py --amp-level O0 --seed $s > reference/fp32-seed$s.log; done
  log: [reference/fp32-seed101.log, reference/fp32-seed102.log, reference/fp32-seed103.log]

trial:
  command: python train.py
  attach: true
  resources: {CPU: 1}
  steps: 160
  env: {OMP_NUM_THREADS: "1"}
  log:
    step: 'step (\d+)'
    loss: 'loss (\S+)'
    metric: 'ms_ssim (\S+)'

budget: {trials: 30}
