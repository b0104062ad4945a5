# ADE20K's 150 classes on one 15 GB GPU. NOT YET TRAINED HERE: these are the field's usual
# settings, with no measured score. With N GPUs, take 16 / N crops a step and set sync_bn.
#   fastai-ext train examples/configs/ade20k.yaml --data ADEChallengeData2016 --out runs/ade20k
data:
  size: 512
  batch_size: 8
augmentation:
  crop: [512, 512]
  scale: [0.5, 2.0]
model:
  backbone: resnet50.a1_in1k
  width: 512
  frozen_stages: 0
optimizer:
  lr: 1e-3
  backbone_lr_factor: 0.4
  weight_decay: 0.05
  clip: 5
  accumulate: 2  # 16 crops a step. On a GPU with over 30 GB, set this to 1 and batch_size to 16
schedule:
  warmup: 0.02
epochs: 64
validate_every: 4
precision: auto
device: cuda
