optimizer:
  optimizer: momentum
  lr_init: 0.02
  loss_scale: 1.0
  warmup_epochs: 4
  group_param: yolov5
  gp_weight_decay: 0.0004
  end_factor: 0.1
