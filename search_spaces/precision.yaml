# Precision alone, for MindSpore's amp levels: the schedule stays as you wrote it.
amp_level: {choices: [O0, O1, O2]}
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # 1 is no scaling
loss_scale_start: {choices: [1024, 65536]}                    # of a dynamic scale
drop_overflow: {choices: [true, false]}                       # drop an overflowed step, or apply it
overflow_mode: {choices: [SATURATION_MODE, INFNAN_MODE]}      # 910B and later
