# NVCaffe's solver. Its precision is in the net's prototxt, which is compared but not searched.
lr: {low: 0.1, high: 3, log: true, relative: true}            # multiples of your LR
warmup: {choices: [0, 100, 500, 2000]}                        # iterations
