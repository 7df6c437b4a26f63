"""Build the site into build/site, in English and under zh/ in Chinese, and check its links."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from website import links, translations
from website.markup import ROOT
from website.pages import Edition

HERE = ROOT / "website"
SITE = ROOT / "build" / "site"

_SECTIONS = {"en": ("Home", "The notes", "The manual"), "zh": ("首页", "笔记", "手册")}
_PYODIDE = ("pyodide.mjs", "pyodide.asm.*", "pyodide-lock.json", "python_stdlib.zip")
# All that the calculator imports. The packages' own __init__.py would import torch.
_CALCULATOR = ("calculator/*.py", "draw/*.py", "layout.py", "threads.py", "traffic.py")


def generate(language: str, url: str, scratch: Path) -> Path:
    """Run the generator for one language. Returns the folder that it wrote."""
    edition = Edition(ROOT, language)

    def added(*pages: Path) -> list[str]:
        return [edition.add(page).relative_to(ROOT).as_posix() for page in pages]

    readme = (ROOT / "README.md").read_text("utf-8")
    manual = [page for page in (ROOT / "docs").glob("*.md") if page.suffixes == [".md"]]
    manual.sort(key=lambda page: readme.rfind(f"(docs/{page.name})") % len(readme))
    home, notes, reference = _SECTIONS[language]
    settings = {
        "INHERIT": "shared.yml",
        "nav": [
            {home: added(ROOT / "README.md")[0]},
            *added(HERE / "calculator.md"),
            {notes: added(*sorted(ROOT.glob("[0-9][0-9]-*/README.md")))},
            {reference: added(*manual, ROOT / "CHANGELOG.md")},
        ],
        "theme": {"language": language},
        "extra": {"root": "." if language == "en" else ".."},
    }
    if url:
        settings["site_url"] = url.rstrip("/") + ("/" if language == "en" else "/zh/")

    project = scratch / language
    for name, content in edition.files.items():
        (project / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "docs" / name).write_text(content, "utf-8")
    shutil.copytree(HERE / "theme", project / "theme")
    shutil.copy(HERE / "zensical.yml", project / "shared.yml")
    (project / "mkdocs.yml").write_text(json.dumps(settings))
    subprocess.run([sys.executable, "-m", "zensical", "build"], cwd=project, check=True)
    return project / "site"


def pack_calculator(runtime: Path, folder: Path) -> None:
    """Put the layout page's scripts in `folder`, with the Python that they run."""
    shutil.copytree(HERE / "calculator", folder)
    for pattern in _PYODIDE:
        for file in (runtime / "node_modules" / "pyodide").glob(pattern):
            shutil.copy(file, folder)
    wheels = [Path(shutil.copy(wheel, folder)).name for wheel in sorted(runtime.glob("*.whl"))]
    (folder / "wheels.json").write_text(json.dumps(wheels))
    with zipfile.ZipFile(folder / "cutegemm.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for package in ("cutegemm", "cutegemm/lab"):
            archive.writestr(f"{package}/__init__.py", "")
        for pattern in _CALCULATOR:
            for file in sorted((ROOT / "cutegemm" / "lab").glob(pattern)):
                archive.write(file, file.relative_to(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m website.build", description=__doc__)
    parser.add_argument("runtime", type=Path, help="the folder with Pyodide and its wheels")
    parser.add_argument("--url", default="", help="where the site will be published")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            site = generate("en", options.url, Path(scratch))
            generate("zh", options.url, Path(scratch)).rename(site / "zh")
        except ValueError as error:
            sys.exit(str(error))
        pack_calculator(options.runtime, site / "calculator")
        if broken := links.broken(site):
            sys.exit("\n".join(broken))
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.copytree(site, SITE)
    print(*translations.report(), f"The site is in {SITE}, and no link is broken.", sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
