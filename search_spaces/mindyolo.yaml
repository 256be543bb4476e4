# mindspore-lab/mindyolo. Your config's own value is always a candidate too.
amp_level: {choices: [O0, O1, O2]}
fp32_ops: {subset_of: [loss]}                                 # keep_loss_fp32
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # 1 is no scaling
loss_scale_start: {choices: [1024, 65536]}                    # of a dynamic scale
drop_overflow: {choices: [true, false]}                       # drop an overflowed step, or apply it
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
ema: {choices: [false]}                                       # one bad step stays in an average for good
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0, 1, 3, 5, 10, 20]}                       # epochs; those that would fill the run are skipped
