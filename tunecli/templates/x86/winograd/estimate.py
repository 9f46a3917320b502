"""Winograd on x86: a config's estimated time, from counts that the CPU's profile prices."""

import math
from functools import reduce

from tunecli.templates.tir import ceil_div
from tunecli.templates.x86.conv.algorithm import image_bytes
from tunecli.templates.x86.emit import costs
from tunecli.templates.x86.emit.costs import LINE_BYTES, PAGE_BYTES, past_l2, share, stream_cycles
from tunecli.templates.x86.emit.multiply import busiest, panel_cycles
from tunecli.templates.x86.winograd import pairing
from tunecli.templates.x86.winograd.guarded import guard_cycles
from tunecli.templates.x86.winograd.plan import WinogradPlan
from tunecli.templates.x86.winograd.transforms import transform_cycles

_KNOWN_PAGES = 2048  # whose addresses a core finds without a walk through the page tables
# Packing may add three times the weights for free, within these bounds. For a default, the bytes
# beyond that count as if they were read from memory so many more times.
_LEAST_FREE_BYTES, _MOST_FREE_BYTES, _PACKED_READS = 16 << 20, 24 << 20, 10
# Speech is uneven within a tile, so the guard doubts some outputs of a plan that has no slack. A
# default pays for this share of plain sums. In pictures there are too few to count.
_DOUBTED_IN_SOUND = 0.02
_DOUBTED_IN_WAVEFORMS = 1.0  # which strided layers shorten, and whose loudness changes far faster
_UNPAIRED_COST = 0.06  # of the products: trained weights and sparse inputs leave tiles unpaired
_UNSPILLED_POINTS = 6  # along one axis, whose transform fits in 16 registers


class Estimate:
    """The busiest thread's share of the work, and the cycles that each part of it takes."""

    def __init__(self, plan: WinogradPlan) -> None:
        layer, cpu, threads = plan.layer, plan.cpu, plan.cpu.threads
        self.plan, self.cpu, self.price = plan, cpu, cpu.profile
        # Its row tiles, and its share of their products and of the two transforms.
        row_tiles, products, ins, outs, self.launches = plan.row_tiles, 1.0, 1.0, 1.0, 1
        if plan.parallel != "stages":
            row_tiles, panels = plan.grid.busiest(threads)
            products = outs = min(1, panels * plan.vectors / layer.groups / plan.columns)
        else:
            items = plan.outer_points * layer.groups * plan.panels
            products, ins = busiest(items, threads) / items, 1 / threads
            outs, self.launches = ins, 3 * ceil_div(row_tiles, plan.block)
        self.row_tiles, self.products = row_tiles, products
        self.tiles, self.blocks = row_tiles * plan.rows, ceil_div(row_tiles, plan.block)
        self.block_tiles = self.tiles / self.blocks
        self.visits = products * row_tiles * plan.points * layer.groups  # of all a row's panels
        # The vectors that it transforms, in each tile.
        self.inputs = ins * layer.groups * plan.terms * plan.in_vectors
        self.outputs = outs * layer.groups * plan.columns
        # Bytes.
        self.image_bytes, tile_bytes = image_bytes(layer), plan.points * cpu.vector_bytes
        self.weights = products * plan.weight_bytes
        self.chunk = plan.depth * plan.lanes * plan.vectors * plan.planes * cpu.vector_bytes
        self.block = self.block_tiles * tile_bytes * max(self.inputs, self.outputs)
        self.workspace = self.tiles * tile_bytes * (self.inputs + self.outputs)  # all the blocks
        self.own, self.shared = self.weights + self.block, plan.weight_bytes + self.block * threads

    def step(self) -> float:
        """One step of a row tile across all its panels."""
        plan, price = self.plan, self.price
        if plan.span > 1:  # per point: two share a step, with the work of making their weights
            loads = (2 * plan.rows / plan.vectors + plan.planes + 1) / 2
            pair = max(plan.rows + plan.planes / 3, loads) * price.late_step + 0.1
            step = plan.columns * pair / 2 * (1 + price.late_small * (plan.rows * plan.vectors < 6))
        elif plan.paired:
            step = pairing.step_cycles(plan.rows, plan.columns, plan.vectors)
            step = price.paired_step * step + price.winograd_turn * plan.panels / 5
        else:
            step = price.winograd_step * panel_cycles(plan.rows, plan.columns, plan.vectors)
            step += price.winograd_turn * plan.panels / plan.unroll
        narrow = price.winograd_narrow * (plan.vectors == 1 and plan.span == 1)
        return step * (1 + narrow + price.winograd_prefetch * plan.fetches("weights"))

    def multiplying(self) -> float:
        plan, price = self.plan, self.price
        chunk = price.winograd_sum * plan.rows * plan.columns + price.winograd_chunk * plan.panels
        vectors = price.winograd_vector * plan.terms * plan.in_vectors * plan.panels
        if plan.layer.in_channels < plan.lanes:  # each term is then a short loop of its own
            vectors += price.winograd_short_term * plan.terms * plan.panels
        cycles = self.visits * (plan.steps * self.step() + plan.chunks * chunk + vectors)
        if plan.paired:
            row = price.paired_row * pairing.row_cycles(plan.terms * plan.in_vectors)
            each_sum = price.paired_sum + price.paired_bare_sum * plan.bare
            cycles += self.tiles * plan.points * (row + each_sum * self.outputs)
        return cycles * (1 + price.winograd_past_l1 * share(self.chunk / self.cpu.l1_bytes - 0.5))

    def transforming(self) -> float:
        axes, price = self.plan.axes, self.price
        if self.plan.bare:
            return 0.0
        tile = self.inputs * transform_cycles(axes, "b") + self.outputs * transform_cycles(
            axes, "a"
        )
        spilled = max(0, max(axis.points for axis in axes) - _UNSPILLED_POINTS)
        cycles = self.tiles * tile * (price.winograd_transform + price.winograd_spill * spilled)
        crowding = share(self.plan.points * LINE_BYTES / self.cpu.l1_bytes)
        return cycles + price.winograd_large_tile * self.workspace / LINE_BYTES * crowding

    def carrying(self) -> float:
        """To pass the workspace through the caches once."""
        cpu = self.cpu
        between_uses = self.block + min(self.weights, self.block + 0.3 * cpu.l2_bytes)
        return stream_cycles(cpu, self.workspace, between_uses, self.block * cpu.threads)

    def fetching(self, carrying: float) -> float:
        """The products' operands, which arrive while they multiply."""
        plan, cpu, price, weights = self.plan, self.cpu, self.price, self.weights
        passes, live = self.blocks * weights, self.shared + self.image_bytes / self.blocks
        again = passes * (plan.outer_points / plan.distinct_points - 1)
        reused = weights * (self.row_tiles * ceil_div(plan.span, 2) - self.blocks)
        cycles = (
            price.winograd_weights * stream_cycles(cpu, passes, self.own, live)
            + price.winograd_shared * stream_cycles(cpu, again, min(self.own, cpu.l2_bytes), 0)
            + price.winograd_reuse * stream_cycles(cpu, reused, self.chunk, self.chunk)
            + price.winograd_operands * carrying
        )
        cycles = max(cycles, costs.cold_cycles(cpu, weights))
        if plan.fetches("weights"):
            return cycles
        # Prefetching pays only for what comes from beyond L2.
        return cycles * (1 + price.winograd_plain_weights * max(cpu.cold, past_l2(cpu, self.own)))

    def images(self) -> float:
        cpu, price, own = self.cpu, self.price, self.image_bytes / self.cpu.threads
        factor = price.winograd_images
        if not self.plan.fetches("images"):
            far = max(cpu.cold, past_l2(cpu, (own + self.own) / 2))
            factor = price.winograd_plain_images + price.winograd_far_images * far
        return factor * stream_cycles(cpu, own, own + self.own, self.shared + self.image_bytes)

    def starting_cold(self, multiplying: float) -> float:
        """For what warm caches would hold. Only the first block's products hide the weights."""
        cpu, price = self.cpu, self.price
        if not cpu.cold:
            return 0.0
        weights = costs.cold_cycles(cpu, self.weights)
        exposed = max(0, price.winograd_cold_pass * weights - multiplying / self.blocks)
        cycles = price.winograd_first_block * exposed * (1 - 1 / self.blocks)
        cycles += price.winograd_few_tiles * weights / self.block_tiles
        cycles += price.winograd_cold_workspace * costs.cold_cycles(cpu, self.block)
        if not self.plan.fetches("weights"):
            cycles += price.winograd_cold_plain * weights
        if not self.plan.fetches("images"):
            images = costs.cold_cycles(cpu, self.image_bytes / cpu.threads)
            cycles += price.winograd_cold_images * images
        return cycles

    def scattering(self) -> float:
        """One point's operands lie all over the workspace: a run here, and a run there."""
        plan, cpu, price = self.plan, self.cpu, self.price
        if plan.bare:
            return 0.0
        run_bytes = plan.run_vectors * cpu.vector_bytes
        row_runs = plan.terms * plan.in_vectors / plan.run_vectors
        readings = 1 if plan.paired else plan.panels  # paired rows are copied into a strip
        runs = self.visits * readings * plan.rows * row_runs  # read in the whole call
        pages = self.block_tiles * ceil_div(plan.tile_vectors, plan.run_vectors)
        pages *= min(1, plan.slots * run_bytes / PAGE_BYTES)
        lines = ceil_div(run_bytes, LINE_BYTES)
        each = price.winograd_many_pages * share(pages / _KNOWN_PAGES - 0.25)
        long_runs = math.log2(lines) * self.workspace / LINE_BYTES  # transforms fill them slowly
        return runs * each + price.winograd_run * long_runs

    def sharing(self) -> float:
        """Lines that pass between cores."""
        plan = self.plan
        if plan.parallel == "stages":
            return self.price.foreign_line * self.workspace / LINE_BYTES
        if not plan.parts_channels:
            return 0.0
        written = self.tiles * self.outputs * math.prod(len(axis.a) for axis in plan.axes)
        return self.price.shared_line * written

    def surcharge(self) -> float:
        """The price of a network's memory: large packed weights must buy real time."""
        cpu, plain = self.cpu, 4 * self.plan.layer.weights
        free = plain + min(max(3 * plain, _LEAST_FREE_BYTES), _MOST_FREE_BYTES)
        excess = max(0, self.plan.weight_bytes - free)
        return _PACKED_READS * costs.cold_cycles(cpu, excess / cpu.threads)

    def repairing(self) -> float:
        """The plain sums that real data will ask for, though the data of a trial do not."""
        plan, layer = self.plan, self.plan.layer
        if not plan.guarded or len(layer.windows) > 1:
            return 0.0
        plain_cycles = layer.flops / (4 * plan.lanes * self.cpu.threads)  # two FMAs in each
        shortens = layer.windows[0].stride > 1 and not layer.windows[0].transposed
        doubted = _DOUBTED_IN_WAVEFORMS if shortens else _DOUBTED_IN_SOUND
        return doubted / plan.guard_slack * plain_cycles

    def unpairing(self, multiplying: float) -> float:
        """The plain steps that real data will ask for."""
        return _UNPAIRED_COST * multiplying * self.plan.paired

    def quantities(self) -> dict[str, float]:
        plan, cpu, price = self.plan, self.cpu, self.price
        multiplying, transforming, carrying = (
            self.multiplying(),
            self.transforming(),
            self.carrying(),
        )
        fetching, scattering = self.fetching(carrying), self.scattering()
        shorter, longer = sorted([multiplying, fetching])
        if plan.paired:
            cycles = price.paired_longer * longer + price.paired_unhidden * shorter
        else:
            cycles = longer + price.winograd_unhidden * shorter
        images, starting, sharing = self.images(), self.starting_cold(multiplying), self.sharing()
        carrying *= price.winograd_workspace
        cycles += transforming + carrying + images + scattering + starting
        cycles *= 1 if plan.parallel == "stages" else plan.grid.waiting(cpu.threads)
        guarding = guard_cycles(plan.layer, cpu) if plan.guarded else 0
        cycles += guarding + 1.5 * self.launches * price.launch + sharing
        cycles += costs.packing_cycles(plan.layer, self.weights)
        ms = 1 / price.cycles_per_ms
        return {
            "estimate_ms": cycles * ms,
            "compute_ms": multiplying * ms,
            "memory_ms": fetching * ms,
            "transform_ms": transforming * ms,
            "carry_ms": carrying * ms,
            "images_ms": images * ms,
            "sharing_ms": sharing * ms,
            "scatter_ms": scattering * ms,
            "cold_ms": starting * ms,
            "guard_ms": guarding * ms,
            "surcharge_ms": (self.surcharge() + self.repairing() + self.unpairing(multiplying))
            * ms,
            "block": ceil_div(self.row_tiles, self.blocks),
            "depth": plan.depth,
            "unroll": plan.unroll,
            "sums": plan.rows * plan.vectors,
            "points": plan.points,
            "variant": reduce(lambda n, axis: 41 * n + axis.points, plan.axes, plan.span),
            "weight_reuse": self.block_tiles,
            "block_in_l1": self.chunk / cpu.l1_bytes,
            "block_in_l2": self.block / cpu.l2_bytes,
            "weights_in_l2": self.weights / cpu.l2_bytes,
        }
