"""Turn the repository's Markdown into the generator's: tabs, anchors, notices and source files.

A page keeps its path, so relative links mean the same on the site as in the repository.
"""

import os
import re
import textwrap
from pathlib import Path

from website import markup
from website.markup import FENCE, HEADING, INLINE_CODE, LINK, MARKER
from website.translations import Translation

_TABS = {"cpp": "C++", "python": "DSL"}
_COPIED = (".svg", ".json")
_NOTICES = {
    "current": "本页由模型译自{}，未经人工校对。代码和插图与英文版共用。",
    "stale": "本页由模型翻译，未经人工校对。{}此后已有改动，请以英文为准。",
    "outgrown": "本页的译文已经过时，下面是{}。",
    "missing": "本页还没有译文，下面是{}。",
}


class Edition:
    """The generator's input for one language. `files` maps a path in it to its content."""

    def __init__(self, root: Path, language: str) -> None:
        self.root = root
        self.language = language
        self.files: dict[Path, str] = {}

    def add(self, path: Path) -> Path:
        """Add a page, a file or a folder, and all that it links to. Returns its path here."""
        if path.is_dir():
            name = path / "README.md"
            if name.is_file():
                return self.add(name)
            make = self._folder
        elif path.suffix == ".md":
            name, make = path, self._page
        elif path.suffix in _COPIED:
            name, make = path, _read
        else:
            name, make = path.with_name(f"{path.name}.md"), _source
        # The generator leaves out a file or a folder whose name starts with a dot.
        key = Path(*(part.lstrip(".") for part in name.relative_to(self.root).parts))
        if key not in self.files:
            self.files[key] = ""  # pages link to each other in circles
            self.files[key] = make(path)
        return self.root / key

    def _page(self, path: Path) -> str:
        prose, listings = markup.split(_read(path))
        anchors = iter(markup.anchors(prose))  # the English ones, so that links serve both
        notice = ""
        if self.language == "zh":
            prose, notice = self._translated(path)
        prose = LINK.sub(lambda link: self._link(link, path), prose)
        prose = HEADING.sub(lambda heading: f"{heading[0]} {{#{next(anchors)}}}", prose)
        prose = HEADING.sub(lambda title: title[0] + notice, prose, count=1)
        prose = prose.replace("<details>", '<details markdown="1">')
        # In a table, GitHub needs a bar in code to be escaped, and the generator needs it bare.
        prose = re.sub(r"(?m)^\|.*", lambda row: INLINE_CODE.sub(_bare_bars, row[0]), prose)
        remaining = iter(listings)
        return MARKER.sub(lambda _: self._listing(next(remaining), path.parent), prose)

    def _translated(self, path: Path) -> tuple[str, str]:
        """The prose to show to a reader of Chinese, and a notice that says what it is."""
        translation = Translation(path)
        if not translation.path.is_file():
            state, prose = "missing", translation.original
        elif not translation.fits:
            state, prose = "outgrown", translation.original
        else:
            state, prose = "stale" if translation.stale else "current", translation.prose
        link = f'<a href="{self._home(path)}../{self._address(path)}">英文原文</a>'
        words = _NOTICES[state].format(link)
        return prose, f'\n\n<p class="translation {state}" data-search-exclude>{words}</p>'

    def _link(self, link: re.Match[str], page: Path) -> str:
        target = link["target"]
        if not target or "://" in target or target.startswith("#"):
            return link[0]
        name, mark, fragment = target.partition("#")
        path = Path(os.path.normpath(page.parent / name.replace(".zh.md", ".md")))
        if not (path.exists() and path.is_relative_to(self.root)):
            raise ValueError(f"{page.relative_to(self.root)} links to {target}, which is not there")
        relative = Path(os.path.relpath(self.add(path), page.parent)).as_posix()
        if self.language == "en" and name.endswith(".zh.md"):
            relative = f"{self._home(page)}zh/{self._address(path)}"
        elif self.language == "zh" and target == page.name:  # a translation's link to its original
            relative = f"{self._home(page)}../{self._address(path)}"
        return f"]({relative}{mark}{fragment})"

    def _home(self, page: Path) -> str:
        """The way up from a page to the top of this language's site."""
        return "../" * len(page.parent.relative_to(self.root).parts)

    def _address(self, page: Path) -> str:
        built = page.with_stem("index") if page.stem == "README" else page
        return built.relative_to(self.root).with_suffix(".html").as_posix()

    def _listing(self, listing: str, folder: Path) -> str:
        """Neighbouring fences in C++ and in Python become tabs. A fence links to its file."""
        fences, blocks = list(FENCE.finditer(listing)), []
        while fences:
            if {fence["language"] for fence in fences[:2]} == set(_TABS):
                for fence in sorted(fences[:2], key=lambda fence: fence["language"]):
                    code = textwrap.indent(self._fence(fence, folder), "    ")
                    blocks.append(f'=== "{_TABS[fence["language"]]}"\n\n{code}')
                blocks[-2] = blocks[-2].replace("===", "===!", 1)  # starts a new set of tabs
                del fences[:2]
            else:
                blocks.append(self._fence(fences.pop(0), folder))
        return textwrap.indent("\n\n".join(blocks), "    " * listing.startswith(" "))

    def _fence(self, fence: re.Match[str], folder: Path) -> str:
        source, title = fence["source"], ""
        if source and (folder / source).is_file():
            self.add(Path(os.path.normpath(folder / source)))
            prompt = "$ python " if fence["language"] == "text" else ""
            title = f"{prompt}[{source}]({source}.md)\n{{.source data-search-exclude=''}}\n\n"
        body = re.sub(f"^{fence['indent']}", "", fence["body"], flags=re.M)
        return f"{title}```{fence['language'] or 'text'}\n{body}```"

    def _folder(self, path: Path) -> str:
        files = sorted(path.glob("*.py"))
        items = "".join(f"- [`{file.name}`]({self.add(file).name})\n" for file in files)
        return f"# {path.name}\n\n{items}"


def _bare_bars(code: re.Match[str]) -> str:
    return code[0].replace("\\|", "|")


def _read(path: Path) -> str:
    return path.read_text("utf-8")


def _source(path: Path) -> str:
    """A page that shows one file."""
    language = {".py": "python", ".cu": "cuda", ".cuh": "cuda", ".sh": "sh"}.get(
        path.suffix, "text"
    )
    return (
        "---\nsearch:\n  exclude: true\nhide: [toc]\n---\n\n"
        f'# `{path.name}`\n\n`````{language} linenums="1"\n{_read(path).rstrip()}\n`````\n'
    )
