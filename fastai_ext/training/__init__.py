"""`fit_and_log`, and the files of a run."""
