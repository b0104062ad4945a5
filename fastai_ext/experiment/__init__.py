"""From one config to a Learner, a run folder and its results."""
