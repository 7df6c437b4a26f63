"""A Relax pass that hands products and their epilogues to our kernels. TVM compiles the rest."""

import hashlib
import subprocess
import tempfile
from pathlib import Path

import tvm
from tvm import relax
from tvm_ffi import libinfo

from cutegemm.export.relax_patterns import Match, find_matches
from cutegemm.export.table import NATIVE, Entry, Table, compile_table, make_table, run_compiler
from cutegemm.runtime.local import local_device


def offload(max_rows: int = 4096, max_batch: int = 64) -> tvm.transform.Pass:
    """Make the pass. The module that it returns holds the kernels, so export it to run it.

    Where a size is dynamic, every number up to `max_rows`, or a convolution's `max_batch`, gets a
    plan, and more take several launches.
    """

    @tvm.transform.module_pass(opt_level=0, name="cutegemm.offload")
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        functions = {x: y for x, y in module.functions_items() if isinstance(y, relax.Function)}
        matches = {x.out: x for function in functions.values() for x in find_matches(function)}
        if not matches:
            return module
        kinds = {(x.named, x.size): x for x in matches.values()}
        entries = []
        for (named, size), match in kinds.items():
            sizes = range(size or 1, (size or (max_rows if match.tail == 1 else max_batch)) + 1)
            digest = hashlib.sha256(repr((named, sizes)).encode()).hexdigest()[:8]
            entries.append(Entry(f"cutegemm_{named.__struct_config__.tag}_{digest}", named, sizes))
        table = make_table(entries, local_device())

        rewriter = _Rewriter(module, matches, [*kinds], table)
        for name, function in functions.items():
            rewriter.builder_.update_func(name, rewriter.visit_expr(function))
        rewritten = relax.transform.DeadCodeElimination()(rewriter.builder_.get())
        linked = module.attrs.get("external_mods", []) if module.attrs else []
        return rewritten.with_attr("external_mods", [*linked, _kernels(table, [*kinds.values()])])

    return run


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    """Gives each match's last variable its new value. The calls before it are then dead."""

    def __init__(self, module: tvm.IRModule, matches: dict, kinds: list, table: Table) -> None:
        super().__init__(module)
        self.matches, self.kinds, self.table = matches, kinds, table

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if match := self.matches.get(binding.var):
            index = self.kinds.index((match.named, match.size))
            # As a second output, the workspace is planned with the rest of the memory.
            workspace = relax.TensorType((self.table.workspace_bytes(index) or 1,), "uint8")
            inputs = relax.Tuple([self.visit_expr(x) for x in match.inputs])
            name = self.table.entries[index].name
            call = relax.call_dps_packed(name, inputs, [binding.var.ty, workspace])
            value = self.builder_.normalize(relax.TupleGetItem(self.builder_.emit(call), 0))
            binding = relax.VarBinding(binding.var, value)
        super().visit_var_binding_(binding)


def _kernels(table: Table, matches: list[Match]) -> tvm.runtime.Module:
    names = [entry.name for entry in table.entries]
    includes = libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "relax.inc").write_text(
            "".join(f"ENTRY({names[i]}, {i}, {match.row})\n" for i, match in enumerate(matches))
        )
        inputs = (
            *(f"-I{path}" for path in includes),
            NATIVE / "relax.c",
            compile_table(table, folder),
        )
        run_compiler(folder, "CC", "-r", "-nostdlib", *inputs, "-o", "kernels.o")
        # Its own symbols become local, so that a module can hold the result of several passes.
        subprocess.run(["objcopy", "--localize-hidden", "kernels.o"], cwd=folder, check=True)
        return tvm.runtime.load_static_library(str(folder / "kernels.o"), names)
