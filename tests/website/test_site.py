"""The site's Markdown, its link check and the translations. `in_browser.py` uses the built site."""

import json
import re

import pytest
from markdown_it import MarkdownIt

from cutegemm.lab.calculator import page as calculator
from website import links, markup, translations
from website.pages import Edition
from website.translations import Translation

ENGLISH = """\
# A note

It takes 4 `loads`: see [below](#the-loop) and [the script](run.py).

## The loop

```python run.py
copy(a)
```

```cpp
copy(b);
```

| a | b |
|---|---|
"""
CHINESE = """\
# 笔记

它需要 4 次 `loads`：见[下文](README.md#the-loop)和[脚本](run.py)。

## 循环

[代码]

| 甲 | 乙 |
|---|---|
"""


@pytest.fixture
def note(tmp_path):
    """A note with a current translation."""
    (tmp_path / "01-note").mkdir()
    (tmp_path / "01-note" / "run.py").write_text("copy(a)  # <b>\n")
    note = Translation(tmp_path / "01-note" / "README.md")
    note.english.write_text(ENGLISH)
    note.path.write_text(CHINESE)
    note.stamp()
    return note


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def staged(note, language):
    edition = Edition(note.english.parents[1], language)
    return edition.files[edition.add(note.english).relative_to(edition.root)]


def test_neighbouring_fences_become_tabs_with_cpp_first(note):
    page = staged(note, "en")
    assert '===! "C++"\n\n    ```cpp\n    copy(b);\n    ```\n\n=== "DSL"' in page
    assert "[run.py](run.py.md)" in page
    assert "[the script](run.py.md)" in page


def test_a_bar_in_a_tables_code_loses_its_backslash(note):
    edit(note.english, "| a | b |", r"| `a \| b` | c \| d |")
    assert r"| `a | b` | c \| d |" in staged(note, "en")


def test_a_page_and_its_translation_can_link_to_each_other(note):
    edit(note.english, "(run.py)", "(README.zh.md)")
    edit(note.path, "(run.py)", "(README.md)")
    assert "[the script](../zh/01-note/index.html)" in staged(note, "en")
    assert "[脚本](../../01-note/index.html)" in staged(note, "zh")


def test_a_comment_in_code_is_no_heading_and_inline_code_is_no_link():
    prose, listings = markup.split("# A `b` (c)\n```sh\n# no\n```\n`f[0](x)` [y](z)\n## A b c\n")
    assert listings == ["```sh\n# no\n```"]
    assert markup.anchors(prose) == ["a-b-c", "a-b-c-1"]
    assert markup.targets(prose) == ["z"]


def test_a_translation_gets_todays_code_and_the_english_anchors(note):
    edit(note.english, "copy(b);", "copy(c);")
    page = staged(note, "zh")
    assert not note.stale
    assert "## 循环 {#the-loop}" in page and "copy(c);" in page and "本页由模型译自" in page
    assert "[代码](README.md#the-loop)" in note.path.read_text()


def test_stamping_twice_changes_nothing(note):
    before = note.path.read_text()
    note.stamp()
    assert note.path.read_text() == before


def test_the_check_names_a_stale_translation_until_it_is_stamped(note, tmp_path, capsys):
    assert translations.main([], tmp_path) == 0
    edit(note.english, "It takes", "It needs")
    assert translations.main([], tmp_path) == 1
    assert "01-note/README.zh.md is stale: 01-note/README.md has changed" in capsys.readouterr().out
    page = staged(note, "zh")
    assert "此后已有改动" in page and "它需要" in page
    assert translations.main(["stamp", str(note.path)]) == 0
    assert translations.report(tmp_path) == []
    note.english.unlink()
    assert translations.report(tmp_path)[0].endswith("README.md is gone")


@pytest.mark.parametrize(
    ("old", "new"),
    [("## The loop", "```sh\nnew\n```\n## The loop"), ("[the script](run.py)", "it")],
)
def test_the_english_stands_in_for_a_translation_that_no_longer_fits(note, old, new):
    edit(note.english, old, new)
    page = staged(note, "zh")
    assert "译文已经过时" in page and "It takes 4" in page and "它需要" not in page


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("需要 4", "需要 5", "lacks the number 4"),
        ("`loads`", "加载", "lacks the code `loads`"),
        ("(run.py)", "(walk.py)", "adds the link walk.py"),
        ("## 循环", "### 循环", "the outline is"),
        ("| 甲 | 乙 |", "| 甲 |", "lacks the row of 2 cells"),
        ("| 甲", "```sh\nls\n```\n| 甲", "a code block of its own"),
    ],
)
def test_stamp_refuses_a_translation_that_differs(note, old, new, reason, capsys):
    edit(note.path, old, new)
    before = note.path.read_text()
    assert translations.main(["stamp", str(note.english)]) == 2
    assert reason in capsys.readouterr().err
    assert note.path.read_text() == before


def test_start_overwrites_nothing_and_its_english_cannot_be_stamped(note, capsys):
    page = str(note.english)
    assert translations.main(["start", page]) == 2
    assert "它需要" in note.path.read_text()
    note.path.unlink()
    assert "还没有译文" in staged(note, "zh")
    assert [translations.main([action, page]) for action in ("stamp", "start", "stamp")] == [
        2,
        0,
        2,
    ]
    assert translations.main(["start", page + ".md"]) == 2
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("start it first", "still in English", "no Markdown"))


@pytest.mark.parametrize("target", ["walk.py", "../../"])
def test_a_link_to_no_file_of_the_repository_stops_the_build(note, target):
    edit(note.english, "(run.py)", f"({target})")
    with pytest.raises(ValueError, match=re.escape(f"01-note/README.md links to {target}")):
        staged(note, "en")


def test_the_link_check_finds_missing_files_and_anchors(tmp_path):
    good = ["b/", "b/index.html#%E5%9D%97", "#top", "https://example.com/none"]
    bad = ["#none", "../", "b/#top", "c.html"]
    anchors = "".join(f'<a href="{link}">' for link in good + bad)
    (tmp_path / "index.html").write_text(f'<p id="top">{anchors}<img src="d.svg">')
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "index.html").write_text('<p id="块">')
    assert links.broken(tmp_path) == [f"index.html: {x} leads nowhere" for x in [*bad, "d.svg"]]


@pytest.mark.parametrize(
    "translation", translations.existing(), ids=lambda t: str(t.path.relative_to(markup.ROOT))
)
def test_a_translation_keeps_what_it_must_and_reads_on_github(translation):
    assert translation.stale or translation.differences() == []
    html = MarkdownIt("commonmark").enable("table").render(translation.path.read_text())
    assert "model-translated" in html
    assert not re.findall(r".{0,20}\*.{0,20}", re.sub(r"<code>.*?</code>", "", html))


@pytest.mark.parametrize(
    ("expression", "cell", "text", "related"),
    [
        ("(4,8):(8,1)", (2, 3), "is index 14, at offset 19", [(2, 3)]),
        ("(2,2):(0,1)", (1, 1), "is index 3, at offset 1", [(0, 1), (1, 1)]),
        ("mma_A(m16n8k8)", (9, 2), "T5 V2 (warp 0, lane 5)", [(1, 2), (1, 3), (9, 2), (9, 3)]),
        ("tv((2,1):(0,0), (1,2))", (0, 0), "T0 V0 (warp 0, lane 0), T1 V0", [(0, 0)]),
        ("tv((2,1):(0,0), (1,2))", (0, 1), "is held by no thread", []),
        ("tv((64,1):(0,0), (1,1))", (0, 0), "lane 15) and 48 more", [(0, 0)]),
        ("tv((1,2):(0,500), (1024,1024))", (0, 0), "T0 V0", [(0, 0)]),
    ],
)
def test_pointing_at_a_cell(expression, cell, text, related):
    answer = json.loads(calculator.point(expression, *cell))
    assert text in answer["text"]
    assert sorted(map(tuple, answer["related"])) == related
