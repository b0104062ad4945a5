# CamVid's 11 classes on a CPU. docs/performance.md has its time and its score.
#   fastai-ext train examples/configs/camvid.yaml --data CAMVID --out runs/camvid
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
