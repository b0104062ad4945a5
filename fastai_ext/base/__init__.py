"""Small foundations that know nothing of segmentation or of fastai."""
