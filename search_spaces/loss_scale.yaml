# The loss-scale policy alone, which costs no speed.
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # 1 is no scaling
loss_scale_start: {choices: [1024, 65536]}                    # of a dynamic scale
loss_scale_window: {choices: [100, 1000, 2000]}               # clean steps before a dynamic scale doubles
drop_overflow: {choices: [true, false]}                       # drop an overflowed step, or apply it
