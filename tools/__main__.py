"""Write the manual's generated pages again: `python -m tools`."""

from pathlib import Path

from tools import command_reference, config_reference, patch_reference

__all__ = ["PAGES"]

_DOCS = Path(__file__).parents[1] / "docs"
PAGES = {
    _DOCS / "commands.md": command_reference.reference_page,
    _DOCS / "config.md": config_reference.reference_page,
    _DOCS / "patches.md": patch_reference.reference_page,
}

if __name__ == "__main__":
    for path, generate in PAGES.items():
        path.write_text(generate(), "utf-8")
