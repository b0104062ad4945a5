# camvid.yaml for half as long again, on a device with native bf16. It needs the transformers
# extra. docs/performance.md has its score.
#   fastai-ext train examples/configs/camvid_bf16.yaml --data CAMVID --out runs/camvid_bf16
data:
  size: 360
  batch_size: 2
augmentation:
  crop: [196, 252]
  scale: [0.75, 1.15]
  focus: 0.8
model:
  backbone: transformers:facebook/dinov2-small
  detail: true
  frozen_stages: 3
optimizer:
  lr: 3.0e-3
  backbone_lr_factor: 0.015
epochs: 9
validate_every: 9
precision: auto
predict_precision: auto
