"""Build fastai_ext, with the start-up hook in wheels and editable installs alike."""

import py_compile
import re
from itertools import chain
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).parent
HOOK = "fastai_ext_compat.pth"
EXTRAS = {
    "smp": ["segmentation-models-pytorch>=0.6"],
    "onnx": ["onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.7"],
    "tensorboard": ["tensorboard"],
    # The last two are for MLflow's default store, an SQLite file.
    "mlflow": ["mlflow-skinny>=3.19", "alembic>=1.20", "SQLAlchemy>=2.1"],
    "wandb": ["wandb>=0.32"],
    "hdf5": ["h5py"],
    "text": ["spacy>=3.7"],
}
NOTEBOOKS = ["ipykernel", "ipython", "nbclient", "nbconvert", "nbformat"]
TOOLS = ["hypothesis", "import-linter", "mypy", "pytest", "pytest-xdist", "responses", "ruff"]
SITE = ["mkdocs>=1.6,<2", "mkdocstrings[python]"]
STUBS = ["types-PyYAML", "types-tabulate"]
PEERS = ["albumentations", "scikit-image", "scikit-learn", "torchmetrics", "transformers>=5"]


class BuildWithHook(build_py):
    """Put the .pth file at the wheel's root, which pip unpacks into site-packages."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:  # pip compiles only wheels, and every start of Python imports this
            py_compile.compile(str(HERE / "_fastai_ext_hook.py"))
        # An editable wheel discards build_lib, and is assembled in install_lib.
        editable_root = self.get_finalized_command("install").install_lib
        self.copy_file(
            HOOK, str(Path(editable_root if self.editable_mode else self.build_lib, HOOK))
        )


def read(name: str) -> str:
    return (HERE / name).read_text(encoding="utf-8")


setup(
    name="fastai_ext",
    version=re.findall(r'__version__ = "(.+)"', read("fastai_ext/__init__.py"))[0],
    description="Segmentation training for fastai v1, on today's PyTorch",
    long_description=read("README.md"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["fastai_ext", "fastai_ext.*"]),
    py_modules=["_fastai_ext_hook"],
    package_data={"fastai_ext": ["py.typed", "*.pyi"], "fastai_ext.report": ["templates/*"]},
    install_requires=[line.split("#")[0].strip() for line in read("requirements.txt").splitlines()],
    extras_require={
        **EXTRAS,
        "dev": [*chain(*EXTRAS.values()), *NOTEBOOKS, *TOOLS, *SITE, *STUBS, *PEERS],
    },
    entry_points={"console_scripts": ["fastai-ext = fastai_ext.cli:main"]},
    cmdclass={"build_py": BuildWithHook},
)
