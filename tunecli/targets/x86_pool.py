"""The thread pool's native code. `runtime/pool.py` has its memory, and docs/python.md its aims.

`call` wraps a kernel or a whole model. Each parallel loop inside then comes to `launch`:

    take the pool for the rest of the call; while another caller has it, work alone
    leave a task on each worker's desk, and wake those that sleep
    run task 0
    take back each task that no worker has started, and run it
    wait for the rest; lend this core to a worker that has lost its own

A desk goes from EMPTY to POSTED by the caller, to RUNNING and back to EMPTY by the worker.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import tvm
from tvm.tirx import compilation_pipeline as pipelines

from tunecli.runtime.pool import ENTRY, MOST_CPUS, CpuSet, Desk, State
from tunecli.templates.tir import Expr
from tunecli.templates.x86.emit.system import SystemEmitter

EMPTY, POSTED, RUNNING, BORROWING, DISMISSED = range(5)  # BORROWING runs on the caller's core
ABSENT, AWAITED, ARRIVED = range(3)  # a member of torch's team

_POLLS = 256  # between two looks at the clock: some 5 to 10 µs
_SPIN_BETWEEN_CALLS_NS = 100_000
_SPIN_WITHIN_CALL_NS = 500_000
_PATIENCE_NS = 15_000  # before a thread that waits makes a system call, and between two
_LATE_NS = 500_000  # OpenMP's barriers take this long only if a thread has lost its core
_DISTRUST = 20  # times as long as the team was late, it is then left alone
_FORGIVEN_NS = 250_000_000  # of that, after a good spell: a stray hiccup is no neighbour
_MOST_DISTRUST_NS = 1_000_000_000

_CLOCK_MONOTONIC = 1
_SYS_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = 202, 128, 129  # both are private to the process
_ANY_BYTES, _ANY_VALUE, _ANY_INT = 16, 8, 1  # tvm-ffi's arguments: a type's number, then a value
_SET_BYTES = ctypes.sizeof(CpuSet)

_SYMBOL = """
@{name} = {definition}
define i64 @address_of_{name}() {{
  %number = ptrtoint ptr @{name} to i64
  ret i64 %number
}}
"""


class Call(ctypes.Structure):
    """One call, on its caller's stack. A thread-local pointer leads `launch` to it."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in "function arguments count result status wanted threads desks inside_ns".split()
    )


class Struct:
    """A structure at an address. Reading or assigning a word emits an atomic load or store."""

    def __init__(self, f: SystemEmitter, layout: Any, address: Expr) -> None:
        vars(self).update(_f=f, _layout=layout, address=f.let(address))

    def at(self, field: str) -> Expr:
        return self.address + getattr(self._layout, field).offset

    def __getattr__(self, field: str) -> Expr:
        return self._f.system("load", self.at(field))

    def __setattr__(self, field: str, value: Expr) -> None:
        self._f.system("store", self.at(field), value)


class PoolFunction(SystemEmitter):
    """A C function of the pool, and the steps that they are made of."""

    def __init__(self) -> None:
        super().__init__()
        definition = f"internal global [{ctypes.sizeof(State)} x i8] zeroinitializer, align 128"
        self.pool = Struct(self, State, self.symbol("tunecli_state", definition))

    def function(self, name: str) -> Any:
        plain, status = super().function(name), tvm.ir.PrimType("int32")
        return self.tirx.PrimFunc(plain.params, plain.body, status, attrs=plain.attrs)

    def symbol(self, name: str, definition: str = "external global i8") -> Expr:
        self.imported.add(_SYMBOL.format(name=name, definition=definition))
        return self.c_call(f"address_of_{name}", returns="int64")

    def argument(self, dtype: str = "int64") -> Expr:
        self._parameters.append(self.tirx.Var("argument", dtype))
        return self.cast(self._parameters[-1], "int64")

    def stack(self, size: int) -> Expr:
        return self.let(self.address(self.array("uint8", size)))

    def desk(self, desks: Expr, number: Expr) -> Struct:
        return Struct(self, Desk, desks + number * ctypes.sizeof(Desk))

    @contextlib.contextmanager
    def each_desk(self, desks: Expr, threads: Expr) -> Iterator[Struct]:
        with self.loop(1, threads) as number:
            yield self.desk(desks, number)

    def change(self, desk: Struct, old: int, new: int) -> Expr:
        """Whether the desk was in the old state, and so is now in the new."""
        return self.system("compare_exchange", desk.at("state"), old, new) == old

    def now_ns(self, clock: Expr = _CLOCK_MONOTONIC) -> Expr:
        time = self.array("int64", 2)
        self.c_call("clock_gettime", clock, self.address(time))
        return self.let(self.read(time, 0) * 1_000_000_000 + self.read(time, 1))

    def futex(self, address: Expr, operation: int, value: int) -> None:
        self.c_call("syscall", _SYS_FUTEX, address, operation, value, 0)

    def poll(self, waiting: Callable[[], Expr]) -> None:
        """Spin for a moment, or until `waiting` no longer holds."""
        turns = self.variable(0)
        with self.repeat(lambda: self.all(waiting(), turns.value < _POLLS)):
            self.system("pause")
            turns.value += 1

    def set_affinity(self, desk: Struct, cpus: Expr) -> None:
        self.c_call("pthread_setaffinity_np", desk.thread, _SET_BYTES, cpus)

    @contextlib.contextmanager
    def moved(self, desk: Struct, cpus: Expr) -> Iterator[None]:
        """Meanwhile the desk's thread keeps to these CPUs."""
        own = self.stack(_SET_BYTES)
        known = self.c_call("pthread_getaffinity_np", desk.thread, _SET_BYTES, own) == 0
        with self.when(known):
            self.set_affinity(desk, cpus)
        yield
        with self.when(known):
            self.set_affinity(desk, own)

    def seat_here(self) -> Expr:
        cpu = self.c_call("sched_getcpu") & (MOST_CPUS - 1)
        return self.system("load", self.pool.at("seat_of_cpu") + 8 * cpu)

    def run_task(self, function: Expr, number: Expr, tasks: Expr, closure: Expr) -> Expr:
        """Gives its status, which is 0 or else -1."""
        environment = self.array("int64", 2)  # TVMParallelGroupEnv
        self.write(environment, 0, 0)
        self.write(environment, 1, tasks)
        return self.system("call_at", function, number, self.address(environment), closure)

    def wake(self, desk: Struct) -> None:
        """After a fence, so that either this sees the worker asleep or the worker sees its task."""
        with self.when(desk.asleep > 0):
            desk.asleep = 0
            self.futex(desk.at("asleep"), _FUTEX_WAKE, 1)

    def sleep(self, desk: Struct) -> None:
        self.system("exchange", desk.at("asleep"), 1)
        with self.when(desk.state == EMPTY):
            self.futex(desk.at("asleep"), _FUTEX_WAIT, 1)
        desk.asleep = 0


def _serve(f: PoolFunction, desk: Struct) -> None:
    """A worker's life. It ends only for a member of torch's team."""
    own_mode = f.stack(8)
    f.system("read_float_mode", own_mode)
    crew = f.let(desk.address - desk.number * ctypes.sizeof(Desk))  # the first desk of its row
    idle_since = f.variable(0)  # 0 until the clock is first read
    with f.repeat(lambda: desk.state < DISMISSED):
        f.poll(lambda: desk.state == EMPTY)
        for posted in f.branches(desk.state == POSTED):
            if posted:
                with f.when(f.change(desk, POSTED, RUNNING)):
                    _run_posted(f, desk)
                idle_since.value = 0
                continue
            now = f.now_ns()
            idle_since.value = f.select(idle_since.value > 0, idle_since.value, now)
            idle, needed = f.let(now - idle_since.value), f.let(f.all(f.pool.busy == crew))
            # Within a call it never yields: another process would keep the core for milliseconds.
            with f.when(f.all(f.tirx.Not(needed), idle > _PATIENCE_NS)):
                f.c_call("sched_yield")
            with f.when(idle > f.select(needed, _SPIN_WITHIN_CALL_NS, _SPIN_BETWEEN_CALLS_NS)):
                f.sleep(desk)
                idle_since.value = 0
    f.system("write_float_mode", own_mode)


def _run_posted(f: PoolFunction, desk: Struct) -> None:
    # If the caller flushes tiny numbers to zero, so must all: no result may show who computed it.
    f.system("write_float_mode", desk.at("float_mode"))
    with f.when(f.run_task(desk.function, desk.number, desk.tasks, desk.closure) != 0):
        f.c_call("TVMFFIErrorMoveFromRaised", desk.at("error"))
    with f.when(f.system("exchange", desk.at("state"), EMPTY) == BORROWING):
        f.futex(desk.at("state"), _FUTEX_WAKE, 1)
        f.sleep(desk)  # which gives the core back


def _work(f: PoolFunction) -> Expr:
    _serve(f, Struct(f, Desk, f.argument()))
    return 0


def _launch(f: PoolFunction) -> Expr:
    """In place of TVMBackendParallelLaunch."""
    function, closure, wanted = f.argument(), f.argument(), f.argument("int32")
    call = Struct(f, Call, f.c_call("pthread_getspecific", f.pool.call_key, returns="int64"))
    status = f.variable(0)
    for ours in f.branches(call.address != 0):
        if not ours:  # someone else in this process uses TVM
            status.value = f.system("call_at", f.pool.tvm_launch, function, closure, wanted)
            continue
        _take_pool(f, call)
        threads, desks = call.threads, call.desks
        with f.when(f.all(threads > 1, desks == f.pool.at("desks"))):
            _take_seat(f)
        with f.each_desk(desks, threads) as desk:
            desk.function, desk.closure, desk.tasks = function, closure, threads
            f.system("read_float_mode", desk.at("float_mode"))
            desk.state = POSTED
        f.system("fence")
        with f.each_desk(desks, threads) as desk:
            f.wake(desk)
        status.value = f.run_task(function, 0, threads, closure)
        with f.each_desk(desks, threads) as desk:
            with f.when(desk.state == POSTED), f.when(f.change(desk, POSTED, EMPTY)):
                status.value |= f.run_task(function, desk.number, threads, closure)
        with f.each_desk(desks, threads) as desk:
            _await(f, desk)
            with f.when((error := desk.error) != 0):
                f.c_call("TVMFFIErrorSetRaised", error)
                f.c_call("TVMFFIObjectDecRef", error)
                desk.error, status.value = 0, -1
    return status.value


def _take_pool(f: PoolFunction, call: Struct) -> None:
    """A call has the pool if it has more than one thread."""
    with f.when(call.threads < call.wanted), f.when(f.pool.busy == 0):
        with f.when(f.system("compare_exchange", f.pool.at("busy"), 0, call.desks) == 0):
            call.threads = call.wanted


def _take_seat(f: PoolFunction) -> None:
    """If the caller has come to a worker's CPUs, that worker gets those that the caller left."""
    pool, seat, left = f.pool, f.seat_here(), f.pool.callers_seat
    with f.when(seat != left):
        pool.callers_seat = seat
        with f.each_desk(pool.at("desks"), pool.size) as desk, f.when(desk.seat == seat):
            desk.seat = left
            f.set_affinity(desk, pool.at("seats") + left * _SET_BYTES)


def _await(f: PoolFunction, desk: Struct) -> None:
    """Until the worker ends its task. It has lost its core if its CPU time stands still."""
    f.poll(lambda: desk.state == RUNNING)
    checked, used = f.variable(0), f.variable(-1)
    with f.repeat(lambda: desk.state == RUNNING):
        with f.when((now := f.now_ns()) - checked.value > _PATIENCE_NS):
            clock = f.array("int32", 1)
            f.c_call("pthread_getcpuclockid", desk.thread, f.address(clock))
            used_now = f.now_ns(f.cast(f.read(clock), "int64"))
            with f.when(used_now == used.value), f.when(f.change(desk, RUNNING, BORROWING)):
                _lend_core(f, desk)
            checked.value, used.value = now, used_now
        f.poll(lambda: desk.state == RUNNING)


def _lend_core(f: PoolFunction, desk: Struct) -> None:
    here, cpu = f.array("int64", _SET_BYTES // 8), f.c_call("sched_getcpu")
    with f.loop(_SET_BYTES // 8) as word:
        f.write(here, word, f.select(word == cpu >> 6, f.index(1) << (cpu & 63), 0))
    with f.moved(desk, f.address(here)), f.repeat(lambda: desk.state == BORROWING):
        f.futex(desk.at("state"), _FUTEX_WAIT, BORROWING)


def _call(f: PoolFunction) -> Expr:
    """For tvm-ffi: call(function, threads, on_torchs_team, *arguments)."""
    _, arguments, count, result = f.argument(), f.argument(), f.argument("int32"), f.argument()
    function, threads, on_team = (
        f.system("load", arguments + index * _ANY_BYTES + _ANY_VALUE) for index in range(3)
    )
    pool, call = f.pool, Struct(f, Call, f.stack(ctypes.sizeof(Call)))
    call.function, call.result = function, result
    call.arguments, call.count = arguments + 3 * _ANY_BYTES, count - 3
    call.wanted, call.threads, call.desks = f.min(threads, pool.size), 1, pool.at("desks")
    started = f.variable(0)
    with f.when(on_team > 0):
        started.value = f.now_ns()
        with f.when(started.value > pool.distrust_until_ns):
            _take_pool(f, call)
    for trusted in f.branches(call.threads > 1):
        if trusted:
            _call_on_team(f, call, started.value)
        else:
            _enter(f, call)
    with f.when(call.threads > 1):
        pool.busy = 0
    return call.status


def _enter(f: PoolFunction, call: Struct) -> None:
    f.c_call("pthread_setspecific", f.pool.call_key, call.address)
    call.status = f.c_call(
        "TVMFFIFunctionCall", call.function, call.arguments, call.count, call.result
    )
    f.c_call("pthread_setspecific", f.pool.call_key, 0)


def _call_on_team(f: PoolFunction, call: Struct, started: Expr) -> None:
    """One OpenMP region for the whole call. Its barriers wait for all, running or not."""
    pool = f.pool
    pool.busy = call.desks = pool.at("team_desks")
    with f.loop(1, call.threads) as number:
        desk = f.desk(call.desks, number)
        desk.state, desk.number, desk.arrival = EMPTY, number, ABSENT
    _take_seat(f)
    # The whole team, since OpenMP would end the threads that a smaller one leaves out.
    f.system("call_at", pool.GOMP_parallel, f.symbol("tunecli_member"), call.address, 0, 0)
    now = f.now_ns()
    with f.when((late := now - started - call.inside_ns) > _LATE_NS):
        since = f.max(pool.distrust_until_ns, now - _FORGIVEN_NS)
        pool.distrust_until_ns = f.min(since + late * _DISTRUST, now + _MOST_DISTRUST_NS)


def _member(f: PoolFunction) -> Expr:
    """What each thread of the team does. The first is the caller."""
    call = Struct(f, Call, f.argument())
    number = f.system("call_at", f.pool.omp_get_thread_num)
    with f.when(number == 0):
        started = f.now_ns()
        _enter(f, call)
        with f.each_desk(call.desks, call.threads) as desk:
            f.system("exchange", desk.at("state"), DISMISSED)
            f.wake(desk)
        call.inside_ns = f.now_ns() - started
        members = f.system("call_at", f.pool.omp_get_num_threads)  # OpenMP may give fewer
        with f.each_desk(call.desks, f.min(call.threads, members)) as desk:
            _await_arrival(f, desk)
    with f.when(f.all(number > 0, number < call.threads)):
        desk = f.desk(call.desks, number)
        desk.thread = f.c_call("pthread_self", returns="int64")
        with f.when(f.seat_here() == f.pool.callers_seat):
            # OpenMP's threads spin without yielding, so two on one core stall each other.
            seat = f.desk(f.pool.at("desks"), number).seat
            with f.moved(desk, f.pool.at("seats") + seat * _SET_BYTES):
                pass
        with f.when(f.system("exchange", desk.at("arrival"), ARRIVED) == AWAITED):
            f.futex(desk.at("arrival"), _FUTEX_WAKE, 1)
        f.c_call("tunecli_work", desk.address)
    return 0


def _await_arrival(f: PoolFunction, desk: Struct) -> None:
    """A member may have been woken on this very core. OpenMP's barrier would keep it off."""
    with f.when(desk.arrival == ABSENT):
        until = f.let(f.now_ns() + _SPIN_BETWEEN_CALLS_NS)
        with f.repeat(lambda: f.all(desk.arrival == ABSENT, f.now_ns() < until)):
            f.system("pause")
        f.system("compare_exchange", desk.at("arrival"), ABSENT, AWAITED)
        with f.repeat(lambda: desk.arrival == AWAITED):
            f.futex(desk.at("arrival"), _FUTEX_WAIT, AWAITED)


def _entry(f: PoolFunction) -> Expr:
    """For tvm-ffi: gives the address of the pool's state."""
    *_, result = f.argument(), f.argument(), f.argument("int32"), f.argument()
    f.pool.launch, f.pool.work = f.symbol("tunecli_launch"), f.symbol("tunecli_work")
    f.system("store", result, _ANY_INT)
    f.system("store", result + _ANY_VALUE, f.pool.address)
    return 0


_FUNCTIONS = {
    "tunecli_work": _work,
    "tunecli_launch": _launch,
    "tunecli_member": _member,
    f"__tvm_ffi_{ENTRY}_call": _call,
    f"__tvm_ffi_{ENTRY}": _entry,
}
_PIPELINE = "tunecli-pool"


def _pipeline() -> tuple[Any, Any, Any]:
    """The functions keep their C signatures."""
    nothing = tvm.ir.transform.Sequential([])
    return nothing, pipelines.finalize_host_passes, pipelines.finalize_device_passes


pipelines.register_tir_pipeline(_PIPELINE, _pipeline)


@cache
def pool_module() -> Any:
    """The pool, compiled for any x86-64 CPU."""
    functions, imported = {}, set[str]()
    for index, (name, body) in enumerate(_FUNCTIONS.items(), 1):
        f = PoolFunction()
        with f.when(body(f) != 0):  # a function of TVM's can only return 0 or, like this, -1
            f.call(f.tirx.call_intrin("int32", "tirx.tvm_throw_last_error"))
        # Only the last function imports, and for all, so that they share one state.
        imported |= f.imported
        f.imported = imported if index == len(_FUNCTIONS) else set()
        functions[name] = f.function(name)
    target = tvm.target.Target({"kind": "llvm", "mcpu": "x86-64", "opt-level": 1})
    return tvm.tirx.build(tvm.IRModule(functions), target, _PIPELINE)
