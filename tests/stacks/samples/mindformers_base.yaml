trainer:
  type: CausalLanguageModelingTrainer
context:
  device_target: Ascend
optimizer:
  type: AdamW
parallel:
  parallel_mode: 1
parallel_config:
  data_parallel: 4
  model_parallel: 2
  pipeline_stage: 1
  micro_batch_num: 16
