"""What fastai's training loop lacks. Private, and the only code that touches fastai's handler."""
