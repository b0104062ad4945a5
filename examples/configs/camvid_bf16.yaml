# CamVid's 11 classes with DINOv2-small, for a device with native bf16. It needs the transformers
# extra. docs/performance.md has its score.
#   fastai-ext train examples/configs/camvid_bf16.yaml --data CAMVID --out runs/camvid_bf16
data:
  size: 360
  batch_size: 2
augmentation:
  crop: [224, 252]
  scale: [0.8, 1.25]
model:
  backbone: transformers:facebook/dinov2-small
  detail: true
  frozen_stages: 3
optimizer:
  lr: 4.0e-3
  backbone_lr_factor: 0.01
epochs: 8
validate_every: 8
precision: auto
predict_precision: auto
