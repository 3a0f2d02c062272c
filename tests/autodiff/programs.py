"""Programs to differentiate, written with a shorthand for `linalg.generic`."""

import re

_NUMBERS = {"zero": "0.0", "one": "1.0", "low": None}
_MINUS_INFINITY = {"f64": "0xFFF0000000000000", "f32": "0xFF800000", "f16": "0xFC00"}


class Program:
    """Each letter is a loop, with the size that `sizes` gives it. A tensor is named with its letters."""

    def __init__(self, element="f64", **sizes):
        self.element, self.sizes, self.types, self.letters = element, sizes, {}, {}
        self.args, self.lines = [], []

    def tensor(self, name, letters, element=None):
        shape = "".join(f"{self.sizes[letter]}x" for letter in letters)
        self.types[name], self.letters[name] = f"tensor<{shape}{element or self.element}>", letters
        return self.types[name]

    def arg(self, name, letters, element=None):
        self.args.append(f"%{name}: {self.tensor(name, letters, element)}")
        return self

    def line(self, text):
        self.lines.append(text)
        return self

    def op(self, name, letters, inputs, body, start=None, element=None):
        """An input is `name` or `name[i, j + k]`. The body sees `%a`, `%b`, ..., `%out`, and sets `%r`."""
        element = element or self.element
        type, reads = self.tensor(name, letters, element), re.findall(r"(\w+)(?:\[(.*?)\])?", inputs)
        indices = [given or ", ".join(self.letters[tensor]) for tensor, given in reads] + [", ".join(letters)]
        loops = list(dict.fromkeys([*letters, *re.findall(r"\b[a-z]\b", " ".join(indices))]))
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({index})>" for index in indices)
        iterators = ", ".join('"parallel"' if loop in letters else '"reduction"' for loop in loops)
        init = f"%{name}_init"
        if start in self.types:
            init = f"%{start}"
        elif start:
            self.line(
                f"{init} = arith.constant dense<{_NUMBERS[start] or _MINUS_INFINITY[element]}> : {type}"
            )
        else:
            self.line(f"{init} = tensor.empty() : {type}")
        types = [self.types[tensor] for tensor, _ in reads]
        elements = [re.search(r"b?[fi]\d+>", each)[0][:-1] for each in types]
        args = "".join(f"%{letter}: {each}, " for letter, each in zip("abcd", elements, strict=False))
        steps = [s if ":" in s or "{" in s or "}" in s else f"{s} : {element}" for s in body.split("; ") if s]
        return self.line(
            f"%{name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}\n"
            f"    ins({', '.join(f'%{tensor}' for tensor, _ in reads)} : {', '.join(types)})"
            f" outs({init} : {type}) {{\n  ^bb0({args}%out: {element}):\n    "
            + "\n    ".join([*steps, f"linalg.yield %r : {element}"])
            + f"\n  }} -> {type}"
        )

    def sum(self, name, letters, source):
        return self.op(name, letters, source, "%r = arith.addf %a, %out", "zero")

    def max(self, name, letters, source, start="low"):
        return self.op(name, letters, source, "%r = arith.maximumf %a, %out", start)

    def dot(self, name, letters, inputs):
        return self.op(name, letters, inputs, "%t = arith.mulf %a, %b; %r = arith.addf %out, %t", "zero")

    def exponentials(self, source):
        """`m`, `e` and `s`: the max along the last letter, `exp(source - m)`, and its sum."""
        letters = self.letters[source]
        self.max("m", letters[:-1], source)
        self.op("e", letters, f"{source}, m", "%t = arith.subf %a, %b; %r = math.exp %t")
        return self.sum("s", letters[:-1], "e")

    def softmax(self, name, source):
        return self.exponentials(source).op(name, self.letters[source], "e, s", "%r = arith.divf %a, %b")

    def returning(self, *names):
        types = ", ".join(self.types[name] for name in names)
        body = "\n  ".join([*self.lines, f"return {', '.join(f'%{name}' for name in names)} : {types}"])
        return f"func.func @f({', '.join(self.args)}) -> ({types}) {{\n  {body}\n}}\n"


def softmax(element="f64", rows=3, columns=5):
    return Program(element, i=rows, j=columns).arg("x", "ij").softmax("y", "x").returning("y")


def layernorm(rows=4, columns=5):
    p = Program(i=rows, j=columns).arg("x", "ij").arg("w", "j").arg("bias", "j")
    p.line(f"%n = arith.constant {columns}.0 : f64").line("%eps = arith.constant 1.0e-5 : f64")
    p.sum("total", "i", "x").op("centred", "ij", "x, total", "%t = arith.divf %b, %n; %r = arith.subf %a, %t")
    p.dot("squares", "i", "centred, centred")
    body = (
        "%v = arith.divf %b, %n; %u = arith.addf %v, %eps; %k = math.rsqrt %u; %h = arith.mulf %a, %k; "
        "%r = math.fma %h, %c, %d"
    )
    return p.op("y", "ij", "centred, squares, w, bias", body).returning("y")


def cross_entropy(rows=3, classes=5):
    p = Program(i=rows, j=classes).arg("x", "ij").arg("labels", "i", "i64").exponentials("x")
    body = (
        "%row = linalg.index 0 : index; %label = arith.index_cast %a : i64 to index; "
        f"%logit = tensor.extract %x[%row, %label] : {p.types['x']}; "
        "%log = math.log %c; %lse = arith.addf %log, %b; %r = arith.subf %lse, %logit"
    )
    return p.op("losses", "i", "labels, m, s", body).sum("loss", "", "losses").returning("loss")


def attention(element="f64", length=4, width=3, masked=False):
    """If `masked`, it takes a bias, and gives zeros for a row whose bias is all -inf."""
    p = Program(element, h=2, i=length, j=length, d=width, c=width)
    p.arg("q", "hid").arg("k", "hjd").arg("v", "hjc").dot("scores", "hij", "q, k")
    if not masked:
        return p.softmax("p", "scores").dot("o", "hic", "p, v").returning("o")
    p.arg("bias", "ij").op("z", "hij", "scores, bias", "%r = arith.addf %a, %b").exponentials("z")
    p.line(f"%low = arith.constant {_MINUS_INFINITY[element]} : {element}")
    p.line(f"%zero = arith.constant 0.0 : {element}").line("%true = arith.constant true")
    p.line(f"%all = tensor.splat %true : {p.tensor('all', 'hi', 'i1')}")
    p.op(
        "dead", "hi", "z", f"%t = arith.cmpf oeq, %a, %low : {element}; %r = arith.andi %t, %out", "all", "i1"
    )
    p.op("p", "hij", "e, s, dead", "%t = arith.divf %a, %b; %r = arith.select %c, %zero, %t")
    return p.dot("o", "hic", "p, v").returning("o")
