# Cityscapes' 19 classes on one large GPU. NOT YET TRAINED HERE: these are the field's usual
# settings, with no measured score. With N GPUs, divide batch_size by N and set sync_bn.
#   fastai-ext train examples/configs/cityscapes.yaml --data CITYSCAPES --out runs/cityscapes
data:
  size: native
  coverage: images  # one crop of each, and whole images in validation, as published results have it
  batch_size: 8
augmentation:
  crop: [512, 1024]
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
epochs: 110
validate_every: 10
precision: auto
device: cuda
