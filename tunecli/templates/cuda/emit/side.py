"""A small job that shares another kernel's launch, as its own would cost a microsecond."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tunecli.templates.cuda.emit.frame import Frame
from tunecli.templates.cuda.emit.launch import Launch
from tunecli.templates.tir import Expr, ceil_div

_OWN_THREADS = 256


@dataclass(frozen=True)
class SideJob:
    """So many items, each for `lanes` neighbouring lanes of a warp."""

    items: int
    lanes: int
    # (kernel, item, lane, whether the item exists). Spare lanes repeat the last.
    emit: Callable[[Launch, Expr, Expr, Expr], None]

    def _each_block(self, threads: int) -> int:
        return threads // 32 * 32 // self.lanes

    def blocks(self, threads: int) -> int:
        return ceil_div(self.items, self._each_block(threads))

    def _emit_block(self, k: Launch, block: Expr) -> None:
        each = self._each_block(k.threads)
        k.await_inputs()
        with k.when(k.thread < each * self.lanes):
            item = k.let(block * each + k.div(k.thread, self.lanes), "item")
            lane = k.let(k.mod(k.thread, self.lanes), "lane")
            self.emit(k, k.let(k.min(item, self.items - 1)), lane, item < self.items)

    def alone(self, frame: Frame, name: str) -> None:
        """Where there is no launch to share."""
        with frame.launch(name, self.blocks(_OWN_THREADS), _OWN_THREADS) as k:
            self._emit_block(k, k.block_index)

    @contextmanager
    def beside(
        self, frame: Frame, name: str, blocks: int, threads: int, shared_bytes: int
    ) -> Iterator[tuple[Launch, Expr]]:
        """A launch with this job's blocks spread evenly among so many others, so that both go
        through a tensor at one pace. The body is for the others, and is given their number."""
        own = self.blocks(threads)
        with frame.launch(name, own + blocks, threads, shared_bytes=shared_bytes) as k:
            before, after = (k.scaled(k.block_index + n, own, own + blocks) for n in (0, 1))
            for is_own in k.branches(after > before):
                if is_own:
                    self._emit_block(k, before)
                else:
                    yield k, k.let(k.block_index - before, "block")
