# For a few dozen labelled photos. It needs the transformers extra. docs/guides/few-labels.md has
# its score, and what to change.
#   fastai-ext train examples/configs/few_labels.yaml --data DATA --out runs/few
data:
  size: 280
  batch_size: 4
  min_batches: 40
augmentation:
  crop: [196, 224]
  scale: [0.8, 1.25]
  focus: 1.0  # a rare class may be in only a few images
model:
  backbone: transformers:facebook/dinov2-small
  frozen_stages: 3
optimizer:
  lr: 1.5e-2
  backbone_lr_factor: 0.004
epochs: 4
validate_every: 4
precision: auto
predict_precision: auto
