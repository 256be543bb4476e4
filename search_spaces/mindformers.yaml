# mindspore-lab/mindformers. Your config's own value is always a candidate too.
amp_level: {choices: [fp32, bf16, fp16]}                      # safest first; bf16 needs a 910B or later
# Each sets its dtype in model_config, if that has one. `residual` is known too.
fp32_ops: {subset_of: [softmax, layernorm, rotary, params]}
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # 1 is no scaling
loss_scale_start: {choices: [1024, 65536]}                    # of a dynamic scale
loss_scale_window: {choices: [100, 1000, 2000]}               # clean steps before a dynamic scale doubles
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0.01, 0.03, 0.1, 0.2]}                     # fractions of the run
