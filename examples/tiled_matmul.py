from tunecli.plugin import Op, Scheduled, Size, Space, Tensor


class TiledMatmul(Op):
    names = ("tiled_matmul",)
    m: Size
    n: Size
    k: Size

    def inputs(self):
        return [Tensor("a", (self.m, self.k), "float32"), Tensor("b", (self.k, self.n), "float32")]

    def outputs(self):
        return [Tensor("c", (self.m, self.n), "float32")]

    def flops(self):
        return 2 * self.m * self.n * self.k

    def reference(self, arrays):
        return [arrays["a"] @ arrays["b"]]

    def define(self, tensors):
        from tvm import te

        a, b, k = tensors["a"], tensors["b"], te.reduce_axis((0, self.k))
        return [te.compute((self.m, self.n), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")]


class Tiles(Scheduled):
    name, computes = "x86.tiles", TiledMatmul

    def space(self, op, target, tolerance):
        space, room = Space(), target.registers - 4
        space.split("rows", op.m, most=12, default=4)
        space.knob("vectors", [1, 2, 4], default=2)
        space.require("the tile fits the registers", lambda c: c["rows"] * c["vectors"] <= room)
        return space

    def schedule(self, sch, op, target, config):
        i, j, k = sch.get_loops("c")
        down, row = sch.split(i, [None, config["rows"]])
        across, column = sch.split(j, [None, config["vectors"] * target.vector_bytes // 4])
        sch.reorder(down, across, k, row, column)
        sch.reverse_compute_at(sch.cache_write("c", 0, "local"), across)
        sch.parallel(sch.fuse(down, across))
        sch.unroll(row)
        sch.vectorize(column)
        sch.decompose_reduction("c", k)
