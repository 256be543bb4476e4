"""The probe: where half precision goes wrong. Only `torch/` and `mindspore/` import a framework."""
