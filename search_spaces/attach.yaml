# What `trial.attach` can apply inside any script. Its own value is always a candidate too.
amp_level: {choices: [O0, O1, O2]}                            # those that the script cannot take are left out
fp32_ops: auto                                                # the probe ranks the candidates
cpu_ops: auto                                                 # only what the probe found that fp32 cannot cure
loss_scale: {choices: [1, 128, 1024, 8192, 65536, dynamic]}   # 1 is no scaling
lr: {low: 0.1, high: 3, log: true, relative: true}            # where trial.knobs binds it, in place of lr_factor
lr_factor: {low: 0.1, high: 3, log: true}                     # multiplies your schedule
warmup: {choices: [0, 20, 100, 500]}                          # updates
