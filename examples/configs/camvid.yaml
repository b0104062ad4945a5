# CamVid's 11 classes with DINOv2-small, on a CPU. It needs the transformers extra.
# docs/performance.md has its time and its score.
#   fastai-ext train examples/configs/camvid.yaml --data CAMVID --out runs/camvid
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
epochs: 6
validate_every: 6
precision: fp32
