# Hugging Face's Trainer. The loss-scale knobs are tried only when trial.config is DeepSpeed's JSON.
amp_level: {choices: [fp32, bf16, fp16]}                      # safest first; bf16 needs a 910B or later
loss_scale: {choices: [128, 1024, 8192, dynamic]}             # fp16 only
loss_scale_start: {choices: [1024, 65536]}                    # of a dynamic scale
loss_scale_window: {choices: [100, 1000, 2000]}               # clean steps before a dynamic scale doubles
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0.03, 0.1, 0.2, 100, 500]}                 # below 1 a fraction of the run, else steps
