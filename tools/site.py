"""A hook for MkDocs: put README.md and CHANGELOG.md, which lie outside docs/, on the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, name in _PAGES.items():
        text = (_ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Follow links to those two. Their pages are one folder lower than their files."""
    names = "|".join(map(re.escape, _PAGES))
    link = rf"\]\((?:\.\./)?((?:\.\./)*)({names})"
    return re.sub(link, lambda found: f"]({found[1]}{_PAGES[found[2]]}", markdown)
