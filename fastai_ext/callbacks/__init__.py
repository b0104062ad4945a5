"""Callbacks for a stock fastai Learner. Each works alone."""
