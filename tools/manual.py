"""MkDocs' hooks. They add the pages that lie outside docs/, the reference, and linked sources."""

import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # MkDocs loads this file by its path.

from tools import reference  # noqa: E402

PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Turns the checkout's links into links of the site. MkDocs reports any that lead nowhere."""
    docs = ROOT / "docs"
    sources: dict[str, Path] = {}

    def relinked(page: Path) -> str:
        def place_of(link: re.Match[str]) -> str:
            target = (page.parent / link[0]).resolve()
            if target.is_relative_to(docs):
                return str(target.relative_to(docs))
            name = str(target.relative_to(ROOT))
            if name not in PAGES and target.is_file():
                sources[f"source/{name}.txt"] = target
            return PAGES.get(name, f"source/{name}.txt")

        return _LINK.sub(place_of, page.read_text())

    for file in files.documentation_pages():
        file.content_string = relinked(docs / file.src_uri)
    pages = {name: relinked(ROOT / source) for source, name in PAGES.items()}
    pages |= {"python.md": reference.python(), "commands.md": reference.commands()}
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    for name, path in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files
