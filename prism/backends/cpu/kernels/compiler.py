"""Turns a kernel into an object file that needs neither Numba nor any library to run."""

import importlib
from typing import Any, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

from prism.backends.cpu.isa import InstructionSet
from prism.backends.cpu.kernels import simd
from prism.backends.cpu.kernels.staging import I64, Value, emitting
from prism.backends.cpu.native import target_machine


class _Collector(codegen.CPUCodeLibrary):  # type: ignore[misc]
    """Keeps Numba's IR as it is. Numba's own library would optimise it for the host's features."""

    def __init__(self, context: Any) -> None:
        super().__init__(context.codegen(), "kernel")
        self.sources: list[str] = []

    def add_ir_module(self, module: Any) -> None:
        self.sources.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        if library is not self and (source := library.get_llvm_str()) not in self.sources:
            self.sources.append(source)


def compile_kernel(
    factory: str, choices: tuple[Any, ...], isa: InstructionSet, symbol: str
) -> bytes:
    machine = target_machine(isa.features)
    return bytes(machine.emit_object(build_module(factory, choices, isa, symbol, machine)))


def build_module(
    factory: str, choices: tuple[Any, ...], isa: InstructionSet, symbol: str, machine: Any
) -> Any:
    """Optimised IR that defines the C function `symbol`, and nothing else."""
    module_name, name = factory.split(".")
    make = getattr(importlib.import_module(f"{__package__}.{module_name}"), name)
    with global_compiler_lock, simd.targeting(isa):
        first, *others = map(llvm.parse_assembly, _lower(make(*choices), symbol))
    for other in others:
        first.link_in(other)
    first.data_layout = str(machine.target_data)
    for item in (*first.functions, *first.global_variables):
        if not item.is_declaration and item.name != symbol:
            item.linkage = "internal"

    # The kernels are vectorised and unrolled already.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(first, passes)
    return first


def _lower(function: Any, symbol: str) -> list[str]:
    context = registry.cpu_target.target_context
    parameters = [kind for name, kind in get_type_hints(function).items() if name != "return"]
    module, library = context.create_module(symbol), _Collector(context)
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * len(parameters)), symbol)
    entry.attributes.add("nounwind")
    # Without this, LLVM turns plain loops into calls to the C library.
    set.add(entry.attributes, '"no-builtins"')
    builder = ir.IRBuilder(entry.append_basic_block())

    if parameters[0] is Value:
        with emitting(builder):
            function(*map(Value, entry.args))
    else:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.forceinline, flags.nrt, flags.error_model = True, False, "numpy"
        kinds = (types.int64,) * len(parameters)
        typing = registry.cpu_target.typing_context
        result = compiler.compile_extra(typing, context, function, kinds, None, flags, {}, library)
        # Numba's calling convention is not C's: it has slots for a result and an exception.
        callee = context.declare_function(module, result.fndesc)
        context.call_conv.call_function(builder, callee, result.fndesc.restype, kinds, entry.args)
    builder.ret(I64(0))
    return [str(module), *library.sources]
