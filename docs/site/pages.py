"""MkDocs hooks that lay the site out as the repository is, so that one link works in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
LINK_TO_SOURCE = re.compile(r"(?<=\]\()((?:\.\./)*)(examples[\w/.]*|LICENSE)(?=\))")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
    pages += [path for path in sorted((ROOT / "docs").rglob("*")) if path.suffix in (".md", ".svg", ".css")]
    site = [file for file in files if file.src_dir != config.docs_dir]  # the theme's
    for page in pages:
        name = page.relative_to(ROOT).as_posix()
        site.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    for name in {name for page in pages for _, name in LINK_TO_SOURCE.findall(page.read_text("utf-8"))}:
        if (ROOT / name).exists():  # otherwise MkDocs reports the link
            text = f"---\nsearch: {{exclude: true}}\n---\n{listing(name)}"
            site.append(
                File.generated(config, f"{name}.md", content=text, inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return Files(site)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return LINK_TO_SOURCE.sub(r"\1\2.md", markdown)


def listing(name: str) -> str:
    """A page that shows a file, or a folder's programs."""
    path = ROOT / name
    if path.is_file():
        return f"# {name}\n\n{code_block(path)}"
    programs = [each for each in sorted(path.rglob("*")) if each.suffix in (".py", ".toml")]
    sections = (f"## `{each.relative_to(path).as_posix()}`\n\n{code_block(each)}" for each in programs)
    return f"# {name}\n\n{''.join(sections)}"


def code_block(path: Path) -> str:
    return f"````{path.suffix[1:] or 'text'}\n{path.read_text('utf-8')}````\n\n"
