"""Where the notes are in a checkout, and what their scripts are called."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def note_folders(root: Path = ROOT) -> list[Path]:
    return sorted(path for path in root.glob("[0-9][0-9]-*") if any(path.glob("*.py")))


def cute_folders(root: Path = ROOT) -> list[Path]:
    """The notes whose kernel is in CuTe C++ and the DSL, and not in other languages."""
    return [folder for folder in note_folders(root) if any(folder.glob("*.cu"))]


def kernel_scripts(folder: Path) -> dict[str, Path]:
    """The scripts that launch a note's kernel, by language. In note 00 that is the naive GEMM.

    A note with no `.cu` file has a GEMM in each of its languages, such as triton_gemm.py.
    """
    if not any(folder.glob("*.cu")):
        return {path.stem.removesuffix("_gemm"): path for path in sorted(folder.glob("*_gemm.py"))}
    return scripts(folder, "naive_gemm" if (folder / "naive_gemm.py").is_file() else None)


def scripts(folder: Path, name: str | None = None) -> dict[str, Path]:
    """The two scripts of a note: 03-tiled-mma has tiled_mma.py and cutedsl_tiled_mma.py."""
    name = name or folder.name.partition("-")[2].replace("-", "_")
    return {"cpp": folder / f"{name}.py", "dsl": folder / f"cutedsl_{name}.py"}
