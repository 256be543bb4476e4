# Megatron-LM and MindSpeed. Your own flags' values are always candidates too.
amp_level: {choices: [fp32, bf16, fp16]}                      # safest first; bf16 needs a 910B or later
fp32_ops: {subset_of: [softmax, gradients, residual]}
loss_scale: {choices: [1024, 8192, 65536, dynamic]}           # fp16 only
loss_scale_start: {choices: [4096, 65536]}                    # the default, 2^32, skips the first steps
loss_scale_window: {choices: [100, 1000, 2000]}               # clean steps before a dynamic scale doubles
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0.01, 0.03, 0.1, 0.2]}                     # fractions of the run
