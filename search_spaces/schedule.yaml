# The LR and its warm-up alone, for when full fp32 misses the reference too.
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0, 1, 3, 5, 10, 20]}                       # in your config's unit: edit these if it counts steps
