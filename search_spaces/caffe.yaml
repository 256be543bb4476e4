# BVLC Caffe has no precision setting and no warm-up. Run `autotune check` first: the batch is the usual cause.
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
