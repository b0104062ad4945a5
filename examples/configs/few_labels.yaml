# For a few dozen labelled photos. It needs the transformers extra. docs/guides/few-labels.md has
# its score, and what to change.
#   fastai-ext train examples/configs/few_labels.yaml --data DATA --out runs/few
data:
  size: 308
  batch_size: 2  # in a short run, more steps are worth more than larger batches
  min_batches: 85
augmentation:
  crop: [196, 224]
  scale: [0.8, 1.25]
  focus: 1.0  # a rare class may be in only a few images
model:
  backbone: transformers:facebook/dinov2-small
  detail: true
  frozen_stages: 3
optimizer:
  lr: 4.0e-3
  backbone_lr_factor: 0.01
epochs: 4
validate_every: 4
precision: auto
predict_precision: auto
