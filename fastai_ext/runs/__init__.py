"""Run folders: their record, and training, scoring and comparing them."""
