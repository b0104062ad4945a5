from fastai_ext.cli import main


def succeed(command):
    assert main(list(map(str, command))) == 0
