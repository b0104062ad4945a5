# ADE20K's 150 classes on one large GPU. NOT YET TRAINED HERE: these are the field's usual
# settings, with no measured score. With N GPUs, divide batch_size by N and set sync_bn.
#   fastai-ext train examples/configs/ade20k.yaml --data ADEChallengeData2016 --out runs/ade20k
data:
  size: 512
  batch_size: 16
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
schedule:
  warmup: 0.02
epochs: 64
validate_every: 4
precision: bf16
device: cuda
