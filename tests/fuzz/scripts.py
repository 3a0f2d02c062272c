"""A transform script that tiles and fuses some of a program's ops."""

from tests.fuzz.writer import Tileable, Writer, listed

_HANDLE = "!transform.any_op"
_TILE_SIZES = (4, 3, 8, 16, 2, 5, 32)
_UNSTRUCTURED = ("tensor.pad", "linalg.softmax", "linalg.pack", "linalg.unpack")
_PRODUCERS = (*_UNSTRUCTURED, "linalg.fill", "tensor.concat", "tensor.expand_shape", "linalg.transpose")
_PATTERNS = ("canonicalization", "tensor.fold_tensor_empty", "tensor.merge_consecutive_insert_extract_slice")


class _Script:
    def __init__(self, w: Writer):
        self.choose, self.unused, self.lines, self.handles = w.choose, list(w.tileables), [], 0
        self.program = "\n".join(w.lines)

    def step(self, text: str, operands: int, results: int) -> list[str]:
        names = [f"%h{self.handles + i}" for i in range(results)]
        self.handles += results
        signature = f"({listed([_HANDLE] * operands)}) -> ({listed([_HANDLE] * results)})"
        self.lines.append(f"{listed(names)} = transform.structured.{text} : {signature}")
        return names

    def match(self, op: Tileable) -> str:
        self.unused.remove(op)
        return self.step(f"match attributes {{{op.tag}}} in %root", 1, 1)[0]

    def match_some(self, names) -> list[str]:
        """A handle to all the ops of each of a few names."""
        chosen = [name for name in names if f"{name} " in self.program and self.choose.chance(0.5)]
        return [self.step(f'match ops{{["{name}"]}} in %root', 1, 1)[0] for name in chosen]

    def sizes(self, op: Tileable, loops, options=_TILE_SIZES) -> list[int]:
        chosen = {self.choose.pick(loops) for _ in range(self.choose.between(1, 2))}
        return [self.choose.pick(options) if loop in chosen else 0 for loop in range(op.loops)]

    def order(self, op: Tileable) -> list[int]:
        """Of the loops. Those that reduce keep theirs, unless it does not matter."""
        order, reduced = self.choose.shuffled(range(op.loops), 0.3), iter(sorted(op.reduced))
        return [next(reduced) if loop in op.reduced and not op.may_reorder else loop for loop in order]

    def tile(self, op: Tileable, handle: str) -> tuple[str, str] | None:
        """The handles of the tiled op and of its innermost loop."""
        parallel = [loop for loop in range(op.loops) if loop not in op.reduced]
        loops = range(op.loops) if op.may_reorder or len(op.reduced) == 1 else parallel
        may_split = op.reduced and op.may_reorder and len(op.results) == 1
        kinds = {"forall": 4, "threads": 1.5} if parallel else {}
        kinds |= {"for": 2, "fuse": 1.5} if loops else {}
        kinds |= {"split": 1.5, "split_forall": 1.5} if may_split else {}
        match kinds and self.choose.weighted(kinds):
            case "forall":
                return self.step(f"tile_using_forall {handle} tile_sizes {self.sizes(op, parallel)}", 1, 2)
            case "threads":
                counts = self.sizes(op, parallel, (2, 3, 5))
                return self.step(f"tile_using_forall {handle} num_threads {counts}", 1, 2)
            case "for":
                sizes = self.sizes(op, loops)
                text = f"tile_using_for {handle} tile_sizes {sizes} interchange = {self.order(op)}"
                tiled, *nest = self.step(text, 1, 1 + sum(map(bool, sizes)))
                return tiled, nest[-1]
            case "fuse":
                sizes = self.sizes(op, loops)
                self.step(f"fuse {handle} tile_sizes {sizes}", 1, 1 + sum(map(bool, sizes)))
            case "split":
                sizes = self.sizes(op, [self.choose.pick(sorted(op.reduced))])
                return self.step(f"tile_reduction_using_for {handle} by tile_sizes = {sizes}", 1, 4)[1::2]
            case "split_forall":
                sizes = self.sizes(op, [self.choose.pick(sorted(op.reduced))], (2, 3, 5))
                return self.step(f"tile_reduction_using_forall {handle} by num_threads = {sizes}", 1, 4)[1::2]
        return None

    def transform(self, op: Tileable) -> None:
        if op.loops > 1 and self.choose.chance(0.1):
            self.step(f"interchange {self.match(op)} iterator_interchange = {self.order(op)}", 1, 1)
        elif tiling := self.tile(op, self.match(op)):
            self.fuse_into(tiling[1], set(op.operands))
            if self.choose.chance(0.3):
                self.tile(op, tiling[0])

    def fuse_into(self, loop: str, needed: set[str]) -> None:
        for producer in self.unused[::-1]:
            if needed.intersection(producer.results) and self.choose.chance(0.8):
                self.step(f"fuse_into_containing_op {self.match(producer)} into {loop}", 2, 2)
                needed.update(producer.operands)
        for producers in self.match_some(_PRODUCERS):
            self.step(f"fuse_into_containing_op {producers} into {loop}", 2, 2)

    def tile_unstructured(self) -> None:
        for ops in self.match_some(_UNSTRUCTURED):
            loop, sizes = self.choose.pick(["forall", "for"]), [0] * self.choose.between(0, 1)
            self.step(f"tile_using_{loop} {ops} tile_sizes {[*sizes, self.choose.pick(_TILE_SIZES)]}", 1, 2)

    def clean_up(self) -> None:
        patterns = f"{{ transform.apply_patterns.{self.choose.pick(_PATTERNS)} }}"
        self.lines.append(f"transform.apply_patterns to %root {patterns} {{apply_cse}} : {_HANDLE}")


def script_for(w: Writer) -> list[str]:
    """A step that does not apply is skipped, since the script cannot foresee them all."""
    script = _Script(w)
    for _ in range(w.choose.between(1, 2)):
        if script.unused:
            script.transform(w.choose.recent(script.unused))
        if w.choose.chance(0.2):
            script.clean_up()
    script.tile_unstructured()
    return [
        "module attributes {transform.with_named_sequence} {",
        f"  transform.named_sequence @__transform_main(%module: {_HANDLE} {{transform.readonly}}) {{",
        f"    transform.sequence %module : {_HANDLE} failures(suppress) {{",
        f"    ^bb0(%root: {_HANDLE}):",
        *(f"      {line}" for line in script.lines),
        "    }",
        "    transform.yield",
        "  }",
        "}",
    ]
