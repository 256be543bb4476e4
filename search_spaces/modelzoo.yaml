# MindSpore ModelZoo. Each knob is tried only if your model's config has a key for it.
amp_level: {choices: [O0, O2]}
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # dynamic needs is_dynamic_loss_scale
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0, 1, 3, 5, 10, 20]}                       # epochs; those that would fill the run are skipped
