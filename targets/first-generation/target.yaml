# A PyTorch down-sampler with an SSIM loss, written wholly in fp32. It fails in the arithmetic of a first-generation
# 910, which multiplies in fp16 whatever it is given, so no fp32 pin can cure it.
name: first-generation

reference:
  metric: psnr
  mode: max
  tolerance: 2
  # Real fp32 runs. To remake them:
  #   for s in 101 102 103; do python train.py --seed $s > reference/fp32-seed$s.log; done
  log: [reference/fp32-seed101.log, reference/fp32-seed102.log, reference/fp32-seed103.log]

trial:
  command: python train.py
  attach: true
  emulate: ascend910a
  resources: {CPU: 1}
  steps: 120
  env: {OMP_NUM_THREADS: "1"}
  log:
    step: 'step (\d+)'
    loss: 'loss (\S+)'
    metric: 'psnr (\S+)'

budget: {trials: 20}
