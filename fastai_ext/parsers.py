"""The command-line options that training scripts share."""

import argparse
from collections.abc import Sequence

__all__ = ["basic_broden_parser", "basic_train_parser", "get_args"]


def basic_train_parser() -> argparse.ArgumentParser:
    """Return a parser with a run's name and the usual options of `fit_and_log`."""
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("save", help="the run's name, for its CSV and its checkpoints")
    add("-e", "--epochs", type=int, default=60, help="total number of epochs")
    add("--start-epoch", type=int, default=0, help="continue from the checkpoint before this epoch")
    add("-r", "--resnet", type=int, default=34, help="depth of the ResNet backbone")
    add("--lr", type=float, default=1e-4, help="peak learning rate")
    add("--wd", type=float, default=None, help="weight decay, if not the Learner's")
    add("--bs", type=int, default=64, help="batch size of each process")
    add("-s", "--size", type=int, default=128, help="size of the training images, in pixels")
    add("-l", "--load", default=None, help="checkpoint whose weights to start from")
    add("--no-one-cycle", action="store_true", help="train at a flat learning rate")
    add("--pretrained", action="store_true", help="start from ImageNet weights")
    add("--pct-start", type=float, default=0.3, help="fraction of one-cycle spent rising")
    return parser


def basic_broden_parser() -> argparse.ArgumentParser:
    """Return `basic_train_parser` with the Broden+ data set's folder."""
    parser = basic_train_parser()
    parser.add_argument("--root", default="unifiedparsing/broden_dataset", help="Broden+ folder")
    return parser


def get_args(argv: Sequence[str] | None = None) -> tuple[argparse.Namespace, list[str]]:
    """Parse the data and loss options, and return them with the arguments that remain.

    Args:
        argv: The arguments to parse. By default, those of the command line.
    """
    # An abbreviation would take `--l` or `--data` away from the parser of the remaining ones.
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--data-path", help="folder of the data set")
    parser.add_argument("--loss", choices=["ce", "kl"], default="ce", help="loss function")
    parser.add_argument("--skip-lateral", action="store_true", help="leave out lateral connections")
    return parser.parse_known_args(argv)
