"""Write vectorised machine code as ordinary Python.

Arithmetic on a `Value` appends an LLVM instruction to the function being written. Loops over
`range` unroll, and loops over `Function.loop` run in the machine code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

INTEGER = ir.IntType(64)
ADDRESS = ir.PointerType()
CACHE_LINE = 64
NEGLIGIBLE = 1e-15
"""A part of a root of unity that is smaller than this is zero but for rounding."""


@dataclass(frozen=True)
class Value:
    """An integer, a float or a vector of floats."""

    builder: ir.IRBuilder
    raw: ir.Value

    def __add__(self, other: Value | float) -> Value:
        return self._apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._apply("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        if not isinstance(other, Value) and abs(other) == 1:
            return self if other == 1 else -self
        return self._apply("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Value) -> Value:
        return self._apply("div", other)

    def __floordiv__(self, other: Value | int) -> Value:
        return self._apply("udiv", other)

    def __mod__(self, other: Value | int) -> Value:
        return self._apply("urem", other)

    def __neg__(self) -> Value:
        negate = self.builder.neg if self.raw.type == INTEGER else self.builder.fneg
        return Value(self.builder, negate(self.raw))

    def __lt__(self, other: Value | int) -> Value:
        return Value(self.builder, self.builder.icmp_signed("<", self.raw, _raw(other)))

    def __gt__(self, other: Value | int) -> Value:
        compare = self.builder.icmp_signed if self.raw.type == INTEGER else self.builder.fcmp_ordered
        return Value(self.builder, compare(">", self.raw, _raw(other, self.raw.type)))

    @property
    def itemsize(self) -> int:
        """The bytes in each number of this vector."""
        return 4 if self.raw.type.element == ir.FloatType() else 8

    def filled(self, number: float) -> Value:
        """A value of this type that holds `number`."""
        return Value(self.builder, _raw(number, self.raw.type))

    def choose(self, if_true: Value | int, if_false: Value | int) -> Value:
        """`if_true` where this comparison holds, and otherwise `if_false`."""
        return Value(self.builder, self.builder.select(self.raw, _raw(if_true), _raw(if_false)))

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """Pick lanes from this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
        return Value(self.builder, self.builder.shuffle_vector(self.raw, other.raw, mask))

    def _apply(self, operation: str, other: Value | float) -> Value:
        operand = _raw(other, self.raw.type)
        if self.raw.type == INTEGER:
            return Value(self.builder, getattr(self.builder, operation)(self.raw, operand))
        return Value(self.builder, getattr(self.builder, "f" + operation)(self.raw, operand, flags=["contract"]))


Index = Value | int


@dataclass(frozen=True)
class Complex:
    """Vectors of real and imaginary parts."""

    re: Value
    im: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex | Value | complex) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)
        if isinstance(other, Value):
            return Complex(self.re * other, self.im * other)
        a = other.real
        b = other.imag
        if abs(b) < NEGLIGIBLE:
            return Complex(self.re * a, self.im * a)
        if abs(a) < NEGLIGIBLE:
            return Complex(self.im * -b, self.re * b)
        return Complex(self.re * a - self.im * b, self.re * b + self.im * a)

    def conjugate(self) -> Complex:
        """re − i·im."""
        return Complex(self.re, -self.im)


@dataclass(frozen=True)
class Array:
    """An address, read and written in items of one type."""

    builder: ir.IRBuilder
    raw: ir.Value
    item: ir.Type

    def __add__(self, offset: Index) -> Array:
        address = self.builder.gep(self.raw, [_raw(offset)], inbounds=True, source_etype=self.item)
        return Array(self.builder, address, self.item)

    def __getitem__(self, index: Index) -> Value:
        return Value(self.builder, self.builder.load((self + index).raw, align=4, typ=self.item))

    def __setitem__(self, index: Index, value: Value | float) -> None:
        self.builder.store(_raw(value, self.item), (self + index).raw, align=4)

    def read(self, index: Index = 0) -> Complex:
        """Complex item `index`, stored as a real item followed by an imaginary one."""
        pair = self + 2 * index
        return Complex(pair[0], pair[1])

    def write(self, index: Index, value: Complex | None) -> None:
        """Store a complex item, or zero for None."""
        pair = self + 2 * index
        pair[0] = 0.0 if value is None else value.re
        pair[1] = 0.0 if value is None else value.im

    def scalars(self) -> Array:
        """The same address, read in single numbers."""
        return Array(self.builder, self.raw, self.item.element)

    def read_numbers(self, count: int) -> Value:
        """The first `count` of these single numbers, as a vector."""
        return Array(self.builder, self.raw, ir.VectorType(self.item, count))[0]

    def broadcast(self, index: Index) -> Value:
        """Scalar number `index` in every lane."""
        scalar = self.scalars()[index]
        first = Value(self.builder, self.builder.insert_element(self.item(ir.Undefined), scalar.raw, INTEGER(0)))
        return first.shuffle(first, [0] * self.item.count)

    def address(self) -> Value:
        """The address as an integer."""
        return Value(self.builder, self.builder.ptrtoint(self.raw, INTEGER))


class Module:
    """A set of functions on vectors of float32 (`itemsize` 4) or float64 (8), of this many `lanes`."""

    def __init__(self, itemsize: int, lanes: int) -> None:
        self.raw = ir.Module()
        self.lanes = lanes
        self.vector = ir.VectorType(ir.FloatType() if itemsize == 4 else ir.DoubleType(), self.lanes)
        self._tables: dict[tuple[tuple[float, ...], ir.Type], ir.GlobalVariable] = {}

    def table(self, values: tuple[float, ...], item: ir.Type) -> ir.GlobalVariable:
        """A constant array of `values` of the type `item`, stored once in the module."""
        if (values, item) not in self._tables:
            kind = ir.ArrayType(item, len(values))
            table = ir.GlobalVariable(self.raw, kind, self.raw.get_unique_name("table"))
            table.initializer = kind(values)
            table.global_constant = True
            table.linkage = "private"
            table.align = CACHE_LINE
            self._tables[values, item] = table
        return self._tables[values, item]


class Function:
    """A function of 64-bit integers, some of them addresses, that is being written. Use it in `with`."""

    def __init__(self, module: Module, name: str, parameters: int) -> None:
        self.module = module
        self.raw = ir.Function(module.raw, ir.FunctionType(ir.VoidType(), [INTEGER] * parameters), name)
        self.raw.attributes.add("nounwind")
        self.raw.linkage = "external" if name == "main" else "internal"
        self.builder = ir.IRBuilder(self.raw.append_basic_block())
        self.parameters = [Value(self.builder, parameter) for parameter in self.raw.args]

    def __enter__(self) -> Function:
        return self

    def __exit__(self, *_: object) -> None:
        self.builder.ret_void()

    def vectors(self, address: Value) -> Array:
        """The vectors at `address`."""
        return Array(self.builder, self.builder.inttoptr(address.raw, ADDRESS), self.module.vector)

    def integers(self, address: Value) -> Array:
        """The 64-bit integers at `address`."""
        return Array(self.builder, self.builder.inttoptr(address.raw, ADDRESS), INTEGER)

    def constants(self, values: Sequence[float]) -> Array:
        """A read-only array of `values`."""
        return self.vectors(self.address_of(self.module.table(tuple(values), self.module.vector.element)))

    def integer_constants(self, values: Sequence[int]) -> Array:
        """A read-only array of the integers `values`."""
        return self.integers(self.address_of(self.module.table(tuple(values), INTEGER)))

    def local_integers(self, count: int) -> Array:
        """Room for `count` integers on the stack."""
        return self.integers(self.address_of(self.builder.alloca(INTEGER, count)))

    def address_of(self, thing: ir.Value) -> Value:
        """The address of a function or a variable, as an integer."""
        return Value(self.builder, self.builder.ptrtoint(thing, INTEGER))

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """Repeat, at run time, the code that the body of the `for` statement writes."""
        builder = self.builder
        entry = builder.block
        body = builder.append_basic_block()
        done = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", _raw(start), _raw(stop)), body, done)
        builder.position_at_end(body)
        index = Value(builder, builder.phi(INTEGER))
        yield index
        following = index + step
        index.raw.add_incoming(_raw(start), entry)
        index.raw.add_incoming(following.raw, builder.block)
        builder.cbranch((following < stop).raw, body, done)
        builder.position_at_end(done)

    def constant(self, number: float) -> Value:
        """A vector with `number` in every lane."""
        return Value(self.builder, _raw(number, self.module.vector))

    def norm(self, components: Sequence[Value]) -> Value:
        """The Euclidean norm of vectors, lane by lane. It is never 0, so that it can divide."""
        vector = self.module.vector
        is_single = vector.element == ir.FloatType()
        name = f"llvm.sqrt.v{vector.count}f{32 if is_single else 64}"
        root = self.module.raw.globals.get(name) or ir.Function(
            self.module.raw, ir.FunctionType(vector, [vector]), name
        )
        floor = self.constant(float(np.finfo(np.float32 if is_single else np.float64).tiny))
        squares = sum((component * component for component in components), floor)
        return Value(self.builder, self.builder.call(root, [squares.raw]))

    def sum(self, terms: Sequence[Complex]) -> Complex:
        """The sum of `terms`, from left to right, or zero."""
        zero = self.constant(0.0)
        return sum(terms[1:], terms[0]) if terms else Complex(zero, zero)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        """Run the code that the body of the `with` statement writes only if `condition` holds."""
        return self.builder.if_then(condition.raw)

    def in_parallel(self, parallel_for: Value, count: Value, task: Function, address: Value) -> None:
        """Have torch's threads call `task(first, last, address)` for `count` items. One item needs no thread."""
        grain_size = 1
        with self.when(count < 2):
            self.call(task, 0, count, address)
        with self.when(count > 1):
            self.call(parallel_for, 0, count, grain_size, self.address_of(task.raw), address)

    def call(self, callee: Function | Value, *arguments: Index) -> None:
        """Call a function of this module, or the C function at an address."""
        if isinstance(callee, Function):
            target = callee.raw
        else:
            signature = ir.FunctionType(ir.VoidType(), [INTEGER] * len(arguments))
            target = self.builder.inttoptr(callee.raw, signature.as_pointer())
        self.builder.call(target, [_raw(argument) for argument in arguments])


def _raw(value: Value | float, kind: ir.Type = INTEGER) -> ir.Value:
    if isinstance(value, Value):
        return value.raw
    return kind([float(value)] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)
