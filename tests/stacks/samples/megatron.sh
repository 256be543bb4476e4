#!/bin/bash
MICRO=2
SAVED=/data/checkpoints
# --bf16 needs a newer chip
TRAINING="
    --micro-batch-size ${MICRO} \
    --global-batch-size 64 \
    --train-iters 5000 \
    --lr 2e-4 \
    --lr-decay-style cosine \
    --lr-warmup-iters 40 \
    --fp16
"
torchrun --nproc_per_node 8 pretrain_gpt.py $TRAINING --save "$SAVED" --load $SAVED 2>&1 | tee train.log
