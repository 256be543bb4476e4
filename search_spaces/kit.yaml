# A script that uses autotune_kit. Give the starting value of each knob in trial.start.
amp_level: {choices: [O0, O1, O2]}
fp32_ops: auto                                                # the probe ranks the candidates
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # 1 is no scaling
drop_overflow: {choices: [true, false]}                       # drop an overflowed step, or apply it
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0, 100, 500]}                              # steps
