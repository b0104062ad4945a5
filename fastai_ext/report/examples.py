"""Until the commands have switched."""

from fastai_ext.report.score_files import worst_and_best

__all__ = ["worst_and_best"]
