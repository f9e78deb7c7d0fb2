"""The Numba type of `simd`'s vectors, and its operators. Imported when a kernel is compiled."""

import operator
from collections.abc import Callable
from typing import Any

from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from tulkur.utils.jit import cgutils
from tulkur.utils.simd import BFLOAT16, F32_VECTOR, emit_broadcast

intrinsic: Any = extending.intrinsic  # Numba's annotations miscount the arguments


class VectorType(types.Type):
    """The Numba type of a vector of 16 float32 lanes."""

    def __init__(self) -> None:
        super().__init__("float32x16")


float32x16 = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    """Lowers `VectorType` to an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, F32_VECTOR)


def _promote_argument(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Broadcast a float to a vector, extend an integer to 64 bits, and mark a bfloat16 pointer."""
    if isinstance(numba_type, types.Float):
        return emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))
    if isinstance(numba_type, types.Integer):
        return context.cast(builder, value, numba_type, types.int64)
    if numba_type == types.CPointer(types.uint16):
        return builder.bitcast(value, BFLOAT16.as_pointer())
    return value


def create_instruction(emit: Callable[..., Any], return_type_name: str) -> Any:
    """Return the intrinsic that `simd.instruction` describes."""
    is_vector = return_type_name == float32x16.name
    return_type = float32x16 if is_vector else getattr(types, return_type_name)

    def infer_types(context: Any, *argument_types: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            pairs = zip(argument_types, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            result = emit(builder, *(_promote_argument(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if result is None else result

        return return_type(types.StarArgTuple.from_types(argument_types)), generate_code

    infer_types.__name__ = emit.__name__
    return intrinsic(infer_types)


def _define_operator(operation: Any, opcode: str) -> None:
    """Define a binary Python operator for two vectors, or for a vector and a float."""

    @type_callable(operation)
    def infer_types(context: Any) -> Any:
        return lambda a, b: float32x16 if float32x16 in (a, b) else None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        return getattr(builder, opcode)(*(_promote_argument(context, builder, *p) for p in pairs))

    lower_builtin(operation, float32x16, float32x16)(generate_code)
    lower_builtin(operation, float32x16, types.Float)(generate_code)
    lower_builtin(operation, types.Float, float32x16)(generate_code)


for _name, _opcode in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _opcode)
    _define_operator(getattr(operator, f"i{_name}"), _opcode)
