# timm (pytorch-image-models), which has no loss-scale flag. Your config's own value is always a candidate too.
amp_level: {choices: [fp32, bf16, fp16]}                      # safest first; bf16 needs a 910B or later
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
ema: {choices: [false]}                                       # one bad step stays in an average for good
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0, 1, 3, 5, 10, 20]}                       # epochs; those that would fill the run are skipped
