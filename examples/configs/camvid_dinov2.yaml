# CamVid's 11 classes with DINOv2-small at its default rates. It needs the transformers extra.
# docs/models.md has its time and its score.
#   fastai-ext train examples/configs/camvid_dinov2.yaml --data CAMVID --out runs/dinov2
data:
  size: 360
  batch_size: 4
augmentation:
  crop: [224, 252]
  scale: [0.8, 1.25]
model:
  backbone: transformers:facebook/dinov2-small
  detail: true
epochs: 9
validate_every: 9
