"""Keep a traced kernel's parameter list whole."""

from typing import Any

from cutlass import Int64, Numeric
from cutlass._mlir import ir
from cutlass.experimental.cuda import tensor_map as dsl_maps

from primitives._asm import asm
from primitives._atoms import map_address


def keep_parameters(_: Any, module: Any, __: Any) -> None:
    """Use every kernel parameter, since from 4.9 on the DSL drops unused ones and the simulator binds by position."""

    def visit(op: Any) -> Any:
        if "gpu.kernel" in op.attributes:
            block = op.regions[0].blocks[0]
            with ir.InsertionPoint.at_block_begin(block), op.location:
                for argument in block.arguments:
                    asm("", value=_as_number(argument))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)


def _as_number(argument: Any) -> Numeric:
    kind = str(getattr(argument, "value", argument).type)
    if kind.startswith("!cuda.tensor_map"):
        return dsl_maps.TensorMap(argument).get_ptr().toint()
    if kind.startswith("!cute_nvgpu"):
        return map_address(argument)
    if kind.startswith("!cute"):
        return getattr(argument, "iterator", argument).toint()
    number = Numeric.from_mlir_type(argument.type)(argument)
    return number if number.width >= 32 else Int64(number)
