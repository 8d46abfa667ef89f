"""Reads PTX text into a syntax tree."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from .errors import ParseError
from .syntax import Address, FloatBits, Instruction, Kernel, Module, Name, Operand, Scope, Variable

_TOKEN = re.compile(
    r"""\n | //[^\n]* | /\*(?s:.*?)\*/
      | \.file[ \t]+\d+[ \t]+"[^"\n]*"[^\n]* | \.loc[ \t][^\n]*
      | "[^"\n]*"
      | \d+\.\d*(?:[eE][-+]?\d+)?
      | [\w$%.]+(?:::[\w.]+)*
      | [^\s\0]""",
    re.VERBOSE | re.ASCII,
)
_NAME = re.compile(r"[A-Za-z_$%]")
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9][0-9]{0,30})U?")
_HEX_FLOAT = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL_FLOAT = re.compile(r"[0-9]+\.[0-9]*(?:[eE][-+]?[0-9]+)?")
_TYPE = re.compile(r"\.(?:pred|(?:[bsuf]|bf)(8|16|32|64|128)(x2)?)")
_SPACES = (".global", ".const", ".shared", ".local", ".param")
_LINKAGE = (".visible", ".extern", ".weak", ".common")
_MAX_NESTING = 100


def parse(text: str) -> Module:
    """Parse a PTX module. Raises ParseError, with the line, for anything else."""
    return _Parser(text).module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.result = Module()
        self.line = 1
        self.source: tuple[int, int] | None = None
        self.tokens = self._scan(text)
        self.token = next(self.tokens, "")

    def _scan(self, text: str) -> Iterator[str]:
        """Yield the tokens, keeping track of lines and of the directives that end with their line."""
        in_asm = False
        for token in _TOKEN.findall(text):
            if token == "\n":
                self.line += 1
            elif token[0] not in "/.":
                yield token
            elif token.startswith(("//", "/*")):
                self.line += token.count("\n")
                if token.endswith("inline asm"):
                    in_asm = "begin" in token
            elif location := re.match(r"\.loc\s+(\d{1,9})\s+(\d{1,9})", token):
                # The lines of one asm string are numbered onwards from its call, so they are not real lines.
                if not in_asm:
                    self.source = (int(location[1]), int(location[2])) if int(location[2]) else None
            elif file := re.match(r'\.file\s+(\d{1,9})\s+"(.*?)"', token):
                self.result.files[int(file[1])] = file[2]
            else:
                yield token

    def error(self, expected: str) -> ParseError:
        found = repr(self.token) if self.token else "the end of the text"
        return ParseError(f"line {self.line} of the PTX: expected {expected}, found {found}")

    def advance(self) -> str:
        token = self.token
        if not token:
            raise self.error("more")
        self.token = next(self.tokens, "")
        return token

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(repr(token))

    def name(self) -> str:
        if not _NAME.match(self.token):
            raise self.error("a name")
        return self.advance()

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        if not (match := _INTEGER.fullmatch(self.token)):
            raise self.error("an integer")
        self.advance()
        digits = match[1]
        return sign * int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)

    def skip_definition(self) -> None:
        """Pass over everything up to a semicolon or the end of a braced body."""
        depth = 0
        while True:
            token = self.advance()
            depth += (token == "{") - (token == "}")
            if depth <= 0 and token in ";}":
                return

    def module(self) -> Module:
        while self.token:
            if self.accept(".version") or self.accept(".address_size"):
                self.advance()
            elif self.accept(".target"):
                self.result.target = self.name()
                while self.accept(","):
                    self.name()
            elif self.token in _LINKAGE:
                self.advance()
            elif self.accept(".entry"):
                kernel = self.kernel()
                self.result.kernels[kernel.name] = kernel
            elif self.token in _SPACES:
                self.result.variables.append(self.variable())
                self.expect(";")
            elif self.token in (".func", ".section", ".pragma"):
                self.skip_definition()
            else:
                raise self.error("a directive")
        return self.result

    def variable(self) -> Variable:
        if self.token not in _SPACES:
            raise self.error("a state space")
        space, alignment, type_name, size, pointer = self.advance()[1:], 0, "", 0, False
        while self.token.startswith("."):
            attribute = self.advance()
            pointer |= attribute.startswith(".ptr")
            if attribute.endswith(".align"):
                stated = self.integer()
                alignment = alignment if pointer else stated  # After .ptr it describes what is pointed at.
            elif (match := _TYPE.fullmatch(attribute)) and match[1]:
                type_name, size = attribute[1:], int(match[1]) // (4 if match[2] else 8)
        if not type_name:
            raise self.error("a type")
        name, count, is_array = self.name(), 1, self.token == "["
        while self.accept("["):
            count *= 0 if self.token == "]" else self.integer()
            self.expect("]")
        initial = self.operand() if self.accept("=") else ()
        values = initial if isinstance(initial, tuple) else (initial,)
        return Variable(name, space, type_name, size * (count or len(values)), alignment or size, is_array, values)

    def kernel(self) -> Kernel:
        kernel = Kernel(self.name())
        if self.accept("("):
            while not self.accept(")"):
                kernel.parameters.append(self.variable())
                self.accept(",")
        while self.token.startswith("."):
            if self.token == ".pragma":
                self.skip_definition()
                continue
            directive, values = self.advance()[1:], []
            while self.token[:1].isdigit():
                values.append(self.integer())
                self.accept(",")
            kernel.directives[directive] = tuple(values)
        self.source = None
        self.expect("{")
        self.body(kernel, Scope(), 0)
        return kernel

    def body(self, kernel: Kernel, scope: Scope, depth: int) -> None:
        if depth > _MAX_NESTING:
            raise self.error(f"at most {_MAX_NESTING} nested scopes")
        while not self.accept("}"):
            if self.accept("{"):
                self.body(kernel, Scope(scope), depth + 1)
            elif self.token.startswith("."):
                self.declaration(kernel, scope)
            elif not self.accept(";"):
                self.statement(kernel, scope)

    def declaration(self, kernel: Kernel, scope: Scope) -> None:
        if self.token == ".pragma":
            self.skip_definition()
            return
        if self.token.startswith(".reg"):
            self.registers(scope)
        elif (variable := self.variable()).space == "param":
            scope.registers[variable.name] = variable.type  # An argument of a call behaves like a register.
        else:
            kernel.variables.append(variable)
        self.expect(";")

    def registers(self, scope: Scope) -> None:
        type_name = self.advance().removeprefix(".reg") or self.advance()
        if not _TYPE.fullmatch(type_name):
            raise self.error(f"a scalar register type in place of {type_name!r}")
        while True:
            name = self.name()
            if self.accept("<"):
                scope.ranges[name] = (self.integer(), type_name[1:])
                self.expect(">")
            else:
                scope.registers[name] = type_name[1:]
            if not self.accept(","):
                return

    def statement(self, kernel: Kernel, scope: Scope) -> None:
        line, source, guard = self.line, self.source, None
        if self.accept("@"):
            negated = self.accept("!")
            guard = Name(self.name(), negated)
        opcode = self.name()
        if guard is None and self.accept(":"):
            scope.labels[opcode] = len(kernel.instructions)
            if self.accept(".branchtargets"):
                scope.tables[opcode] = self.operands(";")
            return
        while self.token.startswith("."):
            opcode += self.advance()
        kernel.instructions.append(Instruction(opcode, self.operands(";"), guard, scope, line, source))

    def operands(self, closer: str, depth: int = 0) -> tuple[Operand, ...]:
        found: list[Operand] = []
        while not self.accept(closer):
            if found:
                self.expect(",")
            found.append(self.operand(depth))
        return tuple(found)

    def operand(self, depth: int = 0) -> Operand:
        if depth > _MAX_NESTING:
            raise self.error(f"at most {_MAX_NESTING} nested operands")
        if _NAME.match(self.token):
            name = Name(self.advance())
            if self.token == "+":
                return Address(name, self.offset())
            return (name, Name(self.name())) if self.accept("|") else name
        if self.token in ("{", "("):
            return self.operands("}" if self.advance() == "{" else ")", depth + 1)
        if self.accept("["):
            return self.address(depth + 1)
        if self.accept("!"):
            return Name(self.name(), negated=True)
        return self.number()

    def number(self) -> int | FloatBits:
        negative = self.accept("-")
        if _HEX_FLOAT.fullmatch(self.token):
            digits = self.advance()[2:]
            bits, size = int(digits, 16), len(digits) // 2
        elif _DECIMAL_FLOAT.fullmatch(self.token):
            bits, size = int.from_bytes(struct.pack("<d", float(self.advance())), "little"), 8
        else:
            return (-self.integer() if negative else self.integer()) + self.offset()
        return FloatBits(bits ^ negative << (8 * size - 1), size)

    def offset(self) -> int:
        total = 0
        while self.accept("+") or self.token == "-":
            total += self.integer()
        return total

    def address(self, depth: int) -> Address:
        base = Name(self.advance()) if _NAME.match(self.token) else None
        offset = (0 if base else self.integer()) + self.offset()
        coordinates = self.operand(depth) if self.accept(",") else ()
        self.expect("]")
        return Address(base, offset, coordinates if isinstance(coordinates, tuple) else (coordinates,))
