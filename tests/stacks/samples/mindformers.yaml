base_config: mindformers_base.yaml
seed: 7
output_dir: ./output
run_mode: finetune
use_parallel: True
runner_config:
  epochs: 2
  batch_size: 2
  gradient_accumulation_steps: 3
lr_schedule:
  type: CosineWithWarmUpLR
  learning_rate: 2.e-5
  warmup_steps: 40
  total_steps: -1
runner_wrapper:
  type: MFTrainOneStepCell
  scale_sense:
    type: DynamicLossScaleUpdateCell
    loss_scale_value: 4096
    scale_factor: 2
    scale_window: 500
model:
  model_config:
    type: TinyConfig
    compute_dtype: "float16"
    layernorm_compute_type: "float32"
    softmax_compute_type: "float16"
    rotary_dtype: "float16"
    param_init_type: "float16"
