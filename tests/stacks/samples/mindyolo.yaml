__BASE__: [./mindyolo_base.yaml]
per_batch_size: 16
epochs: 120
ms_amp_level: O2
ms_loss_scaler_value: 512.0
keep_loss_fp32: False
network:
  model_name: tiny_detector
is_parallel: True
