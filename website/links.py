"""Find the links in a built site that lead nowhere. Links to other hosts are not followed."""

import os
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class _Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str | None] = set()
        self.links: set[str] = set()
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.ids.add(dict(attrs).get("id"))
        self.links.update(value for name, value in attrs if value and name in ("href", "src"))


def broken(site: Path) -> list[str]:
    # The page for a missing address is served at any depth, so its links start at the host's root.
    pages = {path: _Page(path) for path in site.rglob("*.html") if path.name != "404.html"}
    found = []
    for path, page in sorted(pages.items()):
        for link in sorted(page.links):
            url = urlsplit(link)
            if url.scheme:
                continue
            target = Path(os.path.normpath(path.parent / unquote(url.path or path.name)))
            target = target / "index.html" if target.is_dir() else target
            there = target.is_file() and target.is_relative_to(site)
            if there and url.fragment and target in pages:
                there = unquote(url.fragment) in pages[target].ids
            if not there:
                found.append(f"{path.relative_to(site)}: {link} leads nowhere")
    return found
