"""The ladder's results: stored as JSON, and shown as a table and a chart."""

import json
import math
import re
from pathlib import Path
from typing import Any

from cutegemm.lab.draw.svg import INK, MUTED, Panel, captioned, text, text_width
from cutegemm.lab.note import LabError

Results = dict[str, Any]

FORMAT = 2  # in format 1 every step is in both of CUTE
CUTE = ("cpp", "dsl")
LANGUAGES = {
    "cpp": ("CuTe C++", "#2f81f7"),
    "dsl": ("CuTe DSL", "#e8862e"),
    "triton": ("Triton", "#8250df"),
    "cutile": ("cuTile", "#1a7f37"),
}
TABLE_IN_MANUAL = re.compile(r"(?<=<!-- ladder -->\n).*?(?=<!-- /ladder -->)", re.DOTALL)

_BAR, _ROW, _NOTE_GAP, _CUBLAS_WIDTH, _TOP = 10, 25, 7, 400, 24


def read(folder: Path) -> Results:
    path = folder / "ladder.json"
    try:
        results = json.loads(path.read_text(encoding="utf-8"))
        if results["format"] not in (1, FORMAT):
            raise LabError(
                f"{path} has format {results['format']}; this version reads 1 and {FORMAT}."
            )
        table(results)
    except (OSError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise LabError(f"{path} holds no ladder results: {error!r}") from error
    return results


def write(results: Results, folder: Path) -> list[Path]:
    """Store the results and the chart, and renew the table in the folder's notes.md, if any."""
    files = {
        folder / "ladder.json": json.dumps(results, indent=1, ensure_ascii=False) + "\n",
        folder / "ladder.svg": chart(results).svg(),
    }
    manual = folder / "notes.md"
    if manual.is_file() and TABLE_IN_MANUAL.search(old := manual.read_text(encoding="utf-8")):
        files[manual] = TABLE_IN_MANUAL.sub(lambda _: table(results), old)
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_text(content, encoding="utf-8")
    return list(files)


def table(results: Results) -> str:
    cublas = _tflops(results, results["cublas"])
    lines = [
        "| Note | Step | C++, TFLOP/s | DSL, TFLOP/s | C++ / cuBLAS | DSL / cuBLAS |",
        "|---|---|--:|--:|--:|--:|",
    ]
    others: list[str] = []
    spreads = [results["cublas"]["spread"]]
    for step in results["steps"]:
        rates = [_tflops(results, step[language]) for language in _languages(step)]
        ratios = [rate / cublas for rate in rates]
        cells = [*map(_rounded, rates), *(f"{x:.{2 if x >= 0.01 else 4}f}x" for x in ratios)]
        row = f"| {step['note'][:2]} | {step['label']} | {' | '.join(cells)} |"
        (lines if _languages(step) == CUTE else others).append(row)
        spreads += [step[language]["spread"] for language in _languages(step)]
    lines.append(f"| | cuBLAS | {cublas:.0f} | {cublas:.0f} | | |")
    if others:
        lines += ["", "| Note | Step | TFLOP/s | / cuBLAS |", "|---|---|--:|--:|", *others]
    software = ", ".join(f"{name} {version}" for name, version in results["software"].items())
    lines += [
        "",
        f"{_setting(results)}; {software}. "
        f"The widest interquartile range is {max(spreads):.1%} of its median.",
    ]
    return "\n".join(lines) + "\n"


def chart(results: Results) -> Panel:
    """A bar for each step in each of its languages, against a line at cuBLAS's speed."""
    steps, cublas = results["steps"], _tflops(results, results["cublas"])
    notes_width = max(text_width(step["note"], 11) for step in steps) + 14
    left = notes_width + max(text_width(step["label"], 11) for step in steps) + 10
    fastest = max(_tflops(results, step[x]) for step in steps for x in _languages(step))
    scale = _CUBLAS_WIDTH / max(cublas, fastest)
    line, right = left + round(cublas * scale), left + _CUBLAS_WIDTH + 56

    body, y, previous = "", _TOP, None
    legend = [LANGUAGES[x] for x in LANGUAGES if any(x in step for step in steps)]
    for index, (name, colour) in enumerate(legend):
        body += _bar(left + 90 * index, 5, _BAR, colour) + text(left + 90 * index + 15, 14, name)
    for step in steps:
        if step["note"] != previous:
            body += f'<path d="M0 {y}h{right}" stroke="#d1d9e0"/>'
            y += _NOTE_GAP
            body += text(0, y + 14, step["note"], colour=MUTED)
        body += text(notes_width, y + 14, step["label"])
        languages = _languages(step)
        for index, language in enumerate(languages):
            rate = _tflops(results, step[language])
            top = y + index * _BAR + (len(CUTE) - len(languages)) * _BAR // 2
            end = left + max(1, round(rate * scale))
            body += _bar(left, top, end - left, LANGUAGES[language][1])
            # A figure that the cuBLAS line would strike through moves to the line's right.
            body += text(
                (max(end, line) if end > line - 28 else end) + 4, top + 8, _rounded(rate), 9
            )
        y, previous = y + _ROW, step["note"]
    body += f'<path d="M{line} {_TOP - 6}V{y}" stroke="{INK}" stroke-dasharray="4 3"/>'
    body += text(line, 14, f"cuBLAS {cublas:.0f}", anchor="middle")
    return captioned(Panel(right, y, body), "The notes, step by step: TFLOP/s", _setting(results))


def _languages(step: dict[str, Any]) -> tuple[str, ...]:
    """A step is in one of the other languages, or else in both of CuTe's."""
    return tuple(x for x in LANGUAGES if x in step and x not in CUTE)[:1] or CUTE


def _bar(x: int, y: int, width: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{_BAR - 1}" fill="{colour}"/>'


def _rounded(rate: float) -> str:
    return f"{rate:.{0 if rate >= 10 else 1}f}"


def _tflops(results: Results, timing: dict[str, float]) -> float:
    return 2 * math.prod(results["shape"]) / timing["seconds"] / 1e12


def _setting(results: Results) -> str:
    return f"{' × '.join(map(str, results['shape']))} in {results['type']}, {results['gpu']}"
