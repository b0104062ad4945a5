"""A run's settings: from YAML to a `Config`, from that to a `Plan`, and from that to a Learner."""
