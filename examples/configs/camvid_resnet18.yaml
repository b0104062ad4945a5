# CamVid's 11 classes with ResNet-18, which needs no extra and predicts fastest.
# docs/performance.md has its time and its score.
#   fastai-ext train examples/configs/camvid_resnet18.yaml --data CAMVID --out runs/resnet18
data:
  size: 288
  batch_size: 4
augmentation:
  crop: [192, 224]
  scale: [0.8, 1.25]
model:
  backbone: resnet18.a1_in1k
epochs: 13
validate_every: 13
precision: fp32
