"""A transform script that tiles and fuses some of a program's structured ops."""

from tests.fuzz.writer import Tileable, Writer, listed

_HANDLE = "!transform.any_op"


class _Script:
    def __init__(self, w: Writer):
        self.choose, self.unused, self.lines, self.handles = w.choose, list(w.tileables), [], 0

    def step(self, text: str, operands: int, results: int) -> list[str]:
        names = [f"%h{self.handles + i}" for i in range(results)]
        self.handles += results
        signature = f"({listed([_HANDLE] * operands)}) -> ({listed([_HANDLE] * results)})"
        self.lines.append(f"{listed(names)} = transform.structured.{text} : {signature}")
        return names

    def match(self, op: Tileable) -> str:
        self.unused.remove(op)
        return self.step(f"match attributes {{{op.tag}}} in %root", 1, 1)[0]

    def sizes(self, op: Tileable, loops, options=(4, 3, 8, 16, 2, 5, 32)) -> list[int]:
        chosen = {self.choose.pick(loops) for _ in range(self.choose.between(1, 2))}
        return [self.choose.pick(options) if loop in chosen else 0 for loop in range(op.loops)]

    def tile(self, op: Tileable, handle: str) -> tuple[str, str] | None:
        """The handles of the tiled op and of its innermost loop."""
        parallel = [loop for loop in range(op.loops) if loop not in op.reduced]
        loops = range(op.loops) if op.may_reorder or len(op.reduced) == 1 else parallel
        kinds = {"forall": 4, "threads": 1.5} if parallel else {}
        kinds |= {"for": 2, "fuse": 1.5} if loops else {}
        kinds |= (
            {"split": 1.5, "split_forall": 1.5}
            if op.reduced and op.may_reorder and len(op.results) == 1
            else {}
        )
        match kinds and self.choose.weighted(kinds):
            case "forall":
                return self.step(f"tile_using_forall {handle} tile_sizes {self.sizes(op, parallel)}", 1, 2)
            case "threads":
                return self.step(
                    f"tile_using_forall {handle} num_threads {self.sizes(op, parallel, (2, 3, 5))}", 1, 2
                )
            case "for" | "fuse" as kind:
                sizes, name = self.sizes(op, loops), "tile_using_for" if kind == "for" else kind
                tiled, *nest = self.step(f"{name} {handle} tile_sizes {sizes}", 1, 1 + sum(map(bool, sizes)))
                return (tiled, nest[-1]) if kind == "for" else None
            case "split":
                sizes = self.sizes(op, [self.choose.pick(sorted(op.reduced))])
                return self.step(f"tile_reduction_using_for {handle} by tile_sizes = {sizes}", 1, 4)[1::2]
            case "split_forall":
                sizes = self.sizes(op, [self.choose.pick(sorted(op.reduced))], (2, 3, 5))
                return self.step(f"tile_reduction_using_forall {handle} by num_threads = {sizes}", 1, 4)[1::2]
        return None

    def transform(self, op: Tileable) -> None:
        if not (tiling := self.tile(op, self.match(op))):
            return
        (tiled, loop), needed = tiling, set(op.operands)
        for producer in self.unused[::-1]:
            if needed.intersection(producer.results) and self.choose.chance(0.8):
                _, loop = self.step(f"fuse_into_containing_op {self.match(producer)} into {loop}", 2, 2)
                needed.update(producer.operands)
        if self.choose.chance(0.3):
            self.tile(op, tiled)


def script_for(w: Writer) -> list[str]:
    script = _Script(w)
    for _ in range(w.choose.between(1, 2)):
        if script.unused:
            script.transform(w.choose.recent(script.unused))
    return [
        "module attributes {transform.with_named_sequence} {",
        f"  transform.named_sequence @__transform_main(%root: {_HANDLE} {{transform.readonly}}) {{",
        *(f"    {line}" for line in [*script.lines, "transform.yield"]),
        "  }",
        "}",
    ]
