"""Keep the Chinese pages in step with the English. With no arguments, name those that are stale.

PAGE.zh.md lies beside PAGE.md, so both show the same figures. It has a marker in the place of each
listing, and its first line holds a fingerprint of the English prose that it translates.
"""

import argparse
import hashlib
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from website import markup
from website.markup import HEADING, INLINE_CODE, MARKER, ROOT

_HEADER = re.compile(r"\A<!-- English: (\w+) -->\n> .*\n\n")
_OUTLINE = re.compile(rf"{HEADING.pattern}|{MARKER.pattern}", re.M)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*", re.ASCII)


@dataclass(frozen=True)
class Translation:
    """The Chinese version of the page at `english`. It need not exist yet."""

    english: Path

    @property
    def path(self) -> Path:
        return self.english.with_suffix(".zh.md")

    @property
    def original(self) -> str:
        """The English prose."""
        return markup.split(self.english.read_text("utf-8"))[0]

    @property
    def prose(self) -> str:
        """The Chinese prose, with no header, and with its markers bare."""
        return MARKER.sub(r"\1[代码]", _HEADER.sub("", self.path.read_text("utf-8")))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.original.encode()).hexdigest()[:12]

    @property
    def stale(self) -> bool:
        header = _HEADER.match(self.path.read_text("utf-8"))
        return not (header and self.english.is_file() and header[1] == self.fingerprint)

    @property
    def fits(self) -> bool:
        """Whether the English still has this outline, and every link that the Chinese has."""
        same_outline = _outline(self.prose) == _outline(self.original)
        return same_outline and set(self._links(self.prose)) <= set(self._links(self.original))

    def differences(self) -> list[str]:
        """What a translation must keep and this one does not. No program checks the meaning."""
        english, chinese = self.original, self.prose
        found = []
        if _outline(english) != _outline(chinese):
            found.append(f"the outline is {_outline(chinese)}, and must be {_outline(english)}")
        if markup.FENCE.search(chinese):
            found.append("it has a code block of its own: write [代码] in its place")
        for kind, read in (("link", self._links), ("code", INLINE_CODE.findall), ("row", _rows)):
            theirs, ours = Counter(read(english)), Counter(read(chinese))
            found += [f"it lacks the {kind} {item}" for item in theirs - ours]
            found += [f"it adds the {kind} {item}" for item in ours - theirs]
        lacking = set(_NUMBER.findall(english)) - set(_NUMBER.findall(chinese))
        return found + [f"it lacks the number {number}" for number in sorted(lacking)]

    def start(self) -> None:
        """Write the English prose to the translation's file, to be translated in place."""
        if self.path.exists():
            raise ValueError(f"{self.path} exists: edit it, and then stamp it")
        self.path.write_text(self.original, "utf-8")

    def stamp(self) -> None:
        """Record that the Chinese translates today's English, and link its markers to the code."""
        if not self.path.is_file():
            raise ValueError(f"there is no {self.path}: start it first")
        if self.prose == self.original:
            raise ValueError(f"{self.path} is still in English")
        if differences := self.differences():
            raise ValueError("\n".join(f"{self.path}: {line}" for line in differences))
        name, anchors, section = self.english.name, iter(markup.anchors(self.original)), ""

        def linked(part: re.Match[str]) -> str:
            nonlocal section
            if part[1]:
                section = f"#{next(anchors)}"
                return part[0]
            return f"{part[0]}({name}{section})"

        self.path.write_text(
            f"<!-- English: {self.fingerprint} -->\n"
            f"> 本页由模型译自[英文原文]({name})，未经人工校对（model-translated）。\n\n"
            + _OUTLINE.sub(linked, self.prose),
            "utf-8",
        )

    def _links(self, prose: str) -> list[str]:
        """A link to a page's translation counts as one to the page."""
        links = (target.replace(".zh.md", ".md") for target in markup.targets(prose))
        return [self.english.name + link if link.startswith("#") else link for link in links]


def _outline(prose: str) -> str:
    return " ".join(part[1] or "code" for part in _OUTLINE.finditer(prose))


def _rows(prose: str) -> list[str]:
    return [f"of {row.count('|') - 1} cells" for row in re.findall(r"^\|.*", prose, re.M)]


def _of(name: str) -> Translation:
    return Translation(Path(re.sub(r"\.zh\.md$", ".md", name)))


def existing(root: Path = ROOT) -> list[Translation]:
    return [_of(str(path)) for path in sorted([*root.glob("*.zh.md"), *root.glob("*/*.zh.md")])]


def report(root: Path = ROOT) -> list[str]:
    """A line for each translation whose English has changed since it was stamped."""
    return [
        f"{translation.path.relative_to(root)} is stale: {translation.english.relative_to(root)} "
        + ("has changed" if translation.english.is_file() else "is gone")
        for translation in existing(root)
        if translation.stale
    ]


def main(arguments: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(prog="python -m website.translations", description=__doc__)
    actions = parser.add_subparsers()
    for action in (Translation.start, Translation.stamp):
        command = actions.add_parser(action.__name__, help=action.__doc__)
        command.add_argument("page", type=_of, help="such as 03-tiled-mma/README.md")
        command.set_defaults(action=action)
    options = parser.parse_args(arguments)
    if "action" not in options:
        stale = report(root)
        print("\n".join(stale) or f"All {len(existing(root))} translations are current.")
        return 1 if stale else 0
    try:
        if options.page.english.suffix != ".md" or not options.page.english.is_file():
            raise ValueError(f"there is no Markdown page {options.page.english}")
        options.action(options.page)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
