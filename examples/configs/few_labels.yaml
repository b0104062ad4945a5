# For a few dozen labelled images of everyday things. It needs the transformers extra.
# docs/guides/few-labels.md explains it.
#   fastai-ext train examples/configs/few_labels.yaml --data DATA --out runs/few
data:
  size: 308
  batch_size: 4
  min_batches: 150
augmentation:
  crop: [196, 224]
  scale: [0.8, 1.25]
model:
  backbone: transformers:facebook/dinov2-small
  frozen_stages: 3
epochs: 1
precision: auto
predict_precision: auto
