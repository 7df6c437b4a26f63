"""The parts of a Markdown page that the site and the translations need, read as GitHub does."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

FENCE = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*) *(?P<source>\S*)\n(?P<body>(?:.*\n)*?) *```$", re.M
)
# Fences with only blank lines between them, such as one excerpt in both languages, are one listing.
_BLOCK = r"```.*\n(?:(?! *```).*\n)* *```$"
LISTING = re.compile(rf"^( *){_BLOCK}(?:\n+\1{_BLOCK})*", re.M)
HEADING = re.compile(r"^(#+) (.*)$", re.M)
INLINE_CODE = re.compile(r"`[^`\n]*`")
LINK = re.compile(rf"{INLINE_CODE.pattern}|\]\((?P<target>[^)\s]+)\)")

# The line that stands for a listing in a page's prose. In a translation it links to the listing.
MARKER = re.compile(r"^( *)\[代码\](?:\(.*\))?$", re.M)


def split(page: str) -> tuple[str, list[str]]:
    """Separate a page into its prose, with a marker in the place of each listing, and those."""
    return LISTING.sub(r"\1[代码]", page), [listing[0] for listing in LISTING.finditer(page)]


def anchors(prose: str) -> list[str]:
    """The fragment that GitHub gives each heading."""
    seen: Counter[str] = Counter()
    found = []
    for _, title in HEADING.findall(prose):
        words = re.sub(r"\]\([^)]*\)", "", title.lower())
        slug = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
        found.append(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def targets(prose: str) -> list[str]:
    """Where the links and the figures point."""
    return [link["target"] for link in LINK.finditer(prose) if link["target"]]
