"""What threads need and TIR lacks: atomic words, calls through pointers, and the C library.

Every value here is an int64, addresses too.
"""

import contextlib
from collections.abc import Callable, Iterator

from tunecli.templates.tir import Emitter, Expr, Memory

# The body of each helper, in LLVM's language. Its arguments are %a, %b and so on, %p is %a as a
# pointer, and it gives %result.
_HELPERS = {
    "load": "%result = load atomic i64, ptr %p acquire, align 8",
    "store": "store atomic i64 %b, ptr %p release, align 8\n%result = add i64 0, 0",
    "exchange": "%result = atomicrmw xchg ptr %p, i64 %b seq_cst",
    "fetch_add": "%result = atomicrmw add ptr %p, i64 %b seq_cst",
    "compare_exchange": """
        %pair = cmpxchg ptr %p, i64 %b, i64 %c seq_cst seq_cst
        %result = extractvalue {i64, i1} %pair, 0""",
    "fence": "fence seq_cst\n%result = add i64 0, 0",
    "store_fence": 'call void asm sideeffect "sfence", "~{memory}"()\n%result = add i64 0, 0',
    "forget": 'call void asm sideeffect "", "~{memory}"()\n%result = add i64 0, 0',  # loaded values
    "pause": 'call void asm sideeffect "pause", ""()\n%result = add i64 0, 0',
    "read_float_mode": """
        call void asm sideeffect "stmxcsr ($0)", "r,~{memory}"(ptr %p)
        %result = add i64 0, 0""",
    "write_float_mode": """
        call void asm sideeffect "ldmxcsr ($0)", "r,~{memory}"(ptr %p)
        %result = add i64 0, 0""",
    "call_at": """
        %status = call i32 %p(i64 %b, i64 %c, i64 %d, i64 %e)
        %result = sext i32 %status to i64""",
}
_HELPER = """
define i64 @system_{name}(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e) {{
  %p = inttoptr i64 %a to ptr
  {body}
  ret i64 %result
}}
"""
_ADDRESS = """
define i64 @address_as_number(ptr %pointer) {
  %number = ptrtoint ptr %pointer to i64
  ret i64 %number
}
"""


class SystemEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.imported: set[str] = set()  # LLVM IR that the function calls into

    def function(self, name: str) -> Expr:
        function = super().function(name)
        if not self.imported:
            return function
        from tvm.ir import StringImm

        source = StringImm("".join(sorted(self.imported)))
        body = self.tirx.AttrStmt(self.index(0), "pragma_import_llvm", source, function.body)
        return function.with_body(body)

    def address(self, memory: Memory) -> Expr:
        self.imported.add(_ADDRESS)
        pointer = self.tirx.address_of(self.read(memory))
        return self.tirx.call_pure_extern("int64", "address_as_number", pointer)

    def system(self, name: str, *args: Expr) -> Expr:
        """Run one of the helpers above. Those that change a word give its old value."""
        self.imported.add(_HELPER.format(name=name, body=_HELPERS[name]))
        return self.c_call(f"system_{name}", *args, *[0] * (5 - len(args)), returns="int64")

    def c_call(self, name: str, *args: Expr, returns: str = "int32") -> Expr:
        """Call a C function, here and now."""
        result = self.tirx.call_extern(returns, name, *map(self.index, args))
        return self.let(self.cast(result, "int64"), "result")

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Expr]) -> Iterator[None]:
        """A while loop. `condition` may emit statements, which run before each turn."""
        going = self.variable(self._condition(condition()), "going")
        with self.block() as body:
            yield
            going.value = self._condition(condition())
        self.emit(self.tirx.While(going.value, *body))
