"""Whether the work on a card hangs on a value that the script has just read, told from its source.

Nearly every script reads its loss, and only prints it. So the value is followed through
assignments, returns and the user's own functions, until it guards some work or gives it a size.
"""

import ast
import builtins
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from memviz.frameworks.script.frames import is_users, variables_of

CLEAN, VALUE, SIZE = range(3)
"""How much of an expression hangs on the read: nothing, its value, or its size too."""

_DEEPEST = 3
_MAKES = re.compile(r"(new_)?(empty|zeros|ones|full)|rand(n|int|perm)?|a?range|linspace|eye|Subset")
_RESIZES = re.compile(r"view|reshape|repeat\w*|tile|expand|narrow|split|chunk|topk|pad|interpolate")
_COUNTS = re.compile("(flat)?nonzero|argwhere|where|unique|set")
"""The size of the result follows from the values of the arguments."""
_ONLY_LOOKS = re.compile(r"shape|size|ndim|dtype|device|numel|len")
_MOVES = re.compile("cuda|to")
_IDLE = re.compile(
    r"save\w*|is\w+|no_grad|tensor|as_tensor|item|tolist|cpu|numpy|detach|state_dict|train|eval"
    r"|log(_dict|ger)?|print|zero_grad|barrier|synchronize|empty_cache|warn\w*"
)
_OF_FINITENESS = re.compile(r"(?i)isnan|isinf|isfinite")
_OF_MEMORY = re.compile(r"(?i)out.?of.?memory|(\b|_)oom|reduce_batch_size")
_TRAINS = re.compile(r"(?i)\.backward\(|(opt\w*|scaler)\.step\(")
"""An environment and a scheduler have a `step` too."""

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


def steers(frames: Iterable[FrameType], level: int, *, in_model: bool) -> bool:
    """The first frame has made the read, and the others are its callers."""
    for frame in islice(frames, _DEEPEST):
        scope, origin = _place(frame.f_code, frame.f_lasti)
        if scope is None:
            return in_model
        with variables_of(frame) as own:
            variables = frame.f_globals | own
            flow = _Flow(scope, variables, dict.fromkeys(origin, level), in_model)
            others = _sharing(scope, frame.f_code, flow.variables())
            flows = (_Flow(each, variables, levels, in_model) for each, levels in others)
            if flow.steers() or any(each.steers() for each in flows):
                return True
            if not (level := flow.returned()):
                break
    return False


def truth_that_passes(frame: FrameType) -> bool | None:
    """If the frame is at a check, such as an assertion: the answer with which all is well."""
    scope = _scope_of(frame.f_code, frame.f_lineno)
    checks = (e for e in ast.walk(scope) if isinstance(e, ast.Assert | ast.If)) if scope else ()
    check = next(
        (e for e in checks if e.lineno <= frame.f_lineno <= (e.test.end_lineno or 0)), None
    )
    if check is None:
        return None
    parts = [each for each in ast.walk(check.test) if isinstance(each, ast.expr)]
    operands = {_span(e): e for e in parts if not isinstance(e, ast.BoolOp | ast.UnaryOp)}
    spans = list(islice(frame.f_code.co_positions(), frame.f_lasti // 2))
    operand = next((operands[each] for each in reversed(spans) if each in operands), check.test)
    if isinstance(check, ast.If) and not isinstance(check.body[-1], ast.Raise):
        text = ast.unparse(operand)
        return "isfinite" in text if _OF_FINITENESS.search(text) else None
    negations = sum(isinstance(e, ast.UnaryOp) and operand in ast.walk(e) for e in parts)
    return isinstance(check, ast.Assert) != bool(negations % 2)


def _span(node: ast.expr | ast.stmt) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def expects_a_shortage(frames: Iterable[FrameType]) -> bool:
    """Whether one of these calls is within a `try` that is made for running out of memory."""
    for frame in frames:
        scope = _scope_of(frame.f_code, line := frame.f_lineno)
        tries = (each for each in _within(scope.body if scope else ()) if isinstance(each, ast.Try))
        around = (e for e in tries if e.handlers and e.lineno <= line < e.handlers[0].lineno)
        if any(_OF_MEMORY.search(ast.unparse(handler)) for e in around for handler in e.handlers):
            return True
    return False


@cache
def _parsed(path: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(path))) else None
    except SyntaxError:
        return None


def _scope_of(code: CodeType, line: int) -> Scope | None:
    tree = _parsed(code.co_filename)
    kinds = ast.FunctionDef | ast.AsyncFunctionDef
    functions = (each for each in ast.walk(tree) if isinstance(each, kinds)) if tree else ()
    around = [each for each in functions if each.lineno <= line <= (each.end_lineno or 0)]
    return around[-1] if around else tree


def _sharing(
    scope: Scope, code: CodeType, levels: dict[str, int]
) -> Iterator[tuple[Scope, dict[Any, int]]]:
    """The other functions that see some of these variables: attributes of `self`, or globals."""
    tree = _parsed(code.co_filename) or scope
    classes = (each for each in ast.walk(tree) if isinstance(each, ast.ClassDef))
    home = next((each for each in classes if scope in each.body), scope)
    for function in (e for e in home.body if isinstance(e, ast.FunctionDef) and e is not scope):
        own = {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}
        own |= {ast.unparse(each) for each in _stored_in(function.body)}
        names = levels.keys() - own if home is scope else (n for n in levels if "self." in n)
        if shared := {name: levels[name] for name in names}:
            yield function, shared


def _stored_in(body: Iterable[ast.AST]) -> list[ast.AST]:
    return [each for each in _within(body) if isinstance(getattr(each, "ctx", None), ast.Store)]


def _place(code: CodeType, instruction: int) -> tuple[Scope | None, list[ast.AST]]:
    """The function that is running, and the expression in it."""
    span = next(islice(code.co_positions(), instruction // 2, None))
    if span[0] is None or (scope := _scope_of(code, span[0])) is None:
        return None, []
    nodes = [each for each in ast.walk(scope) if isinstance(each, ast.expr | ast.stmt)]
    exact = [each for each in nodes if _span(each) == span]
    found = exact or [each for each in nodes if each.lineno == span[0]]
    return scope, [getattr(each, "test", each) for each in found]


def _within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """But not within other functions, or within what only reports an error."""
    for node in nodes:
        if not isinstance(node, Scope | ast.ClassDef | ast.Raise | ast.Assert):
            yield node
            yield from _within(ast.iter_child_nodes(node))


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class _Flow:
    """Within one function, whatever the order of its lines."""

    def __init__(
        self,
        scope: Scope,
        variables: Mapping[str, Any],
        levels: dict[Any, int],
        in_model: bool,
        depth: int = 0,
    ) -> None:
        """`levels` are by node, or by a variable's name."""
        self._variables, self._levels = variables, levels
        self._in_model, self._depth = in_model, depth
        self._nodes = list(_within(scope.body))
        items = (e for e in self._nodes if isinstance(e, ast.Attribute) and e.attr == "item")
        self._single = {each.value for each in items}
        """Expressions that give one number, and so have no size to speak of."""
        while any(list(map(self._spread, self._nodes))):
            pass

    def steers(self) -> bool:
        return any(self._guards_work(each) or self._sizes_work(each) for each in self._nodes)

    def variables(self) -> dict[str, int]:
        return {name: level for name, level in self._levels.items() if isinstance(name, str)}

    def returned(self) -> int:
        returns = (each for each in self._nodes if isinstance(each, ast.Return | ast.Yield))
        return max((self._level(each.value) for each in returns), default=CLEAN)

    def _level(self, node: ast.AST | None) -> int:
        if node in self._levels:
            return self._levels[node]
        match node:
            case None | ast.JoinedStr() | ast.Lambda():
                return CLEAN
            case ast.Attribute(value=owner, attr="item"):
                return min(self._level(owner), VALUE)
            case ast.Name(id=name):
                return self._levels.get(name, CLEAN)
            case ast.Attribute(value=owner, attr=name):
                own = self._levels.get(ast.unparse(node), CLEAN)
                of_owner = self._level(owner)
                return own or (_of_its_shape(of_owner) if _ONLY_LOOKS.fullmatch(name) else of_owner)
            case ast.Subscript(value=whole, slice=index):
                own = self._levels.get(ast.unparse(node), CLEAN)
                return SIZE if self._level(index) else own or self._level(whole)
            case ast.BinOp(left=ast.List(), op=ast.Mult(), right=times) if self._level(times):
                return SIZE
            case ast.Call(args=args, keywords=keywords):
                given = [self._level(each) for each in (*args, *keywords)]
                name, owner = _called(node), self._value(getattr(node.func, "value", node))
                sizes = given[isinstance(owner, ModuleType) :]  # torch.topk(x, k), or x.topk(k)
                is_sized = (_MAKES.fullmatch(name) and any(given)) or (
                    _RESIZES.fullmatch(name) and any(sizes)
                )
                if is_sized or (_COUNTS.fullmatch(name) and len(args) < 2 and any(given)):
                    return SIZE
                if _ONLY_LOOKS.fullmatch(name):
                    return max([self._level(node.func), *map(_of_its_shape, given)])
            case ast.comprehension(ifs=tests) if any(map(self._level, tests)):
                return SIZE
        return max(map(self._level, ast.iter_child_nodes(node)), default=CLEAN)

    def _spread(self, node: ast.AST) -> bool:
        """Whether that has raised the level of a variable."""
        match node:
            case ast.Assign(targets=targets, value=value):
                return self._raise(targets, self._level(value))
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
                return self._raise([node.target], self._level(node.value))
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                return self._raise([target], min(self._level(items), VALUE))
            case ast.Call(func=ast.Attribute(value=whole, attr="append" | "extend"), args=[item]):
                return self._raise([whole], min(self._level(item), VALUE))
            case ast.If(test=test) if self._level(test) and not _is_plain(node):
                return self._raise(_stored_in([*node.body, *node.orelse]), VALUE)
        return False

    def _raise(self, targets: Iterable[ast.AST], level: int) -> bool:
        parts = (part for each in targets for part in getattr(each, "elts", [each]))
        kinds = ast.Name | ast.Attribute | ast.Subscript
        names = (ast.unparse(each) for each in parts if level and isinstance(each, kinds))
        lower = [name for name in names if self._levels.get(name, CLEAN) < level]
        self._levels.update(dict.fromkeys(lower, level))
        return bool(lower)

    def _guards_work(self, node: ast.AST) -> bool:
        match node:
            case ast.If() | ast.While() | ast.IfExp() if self._level(node.test):
                parts = [each for each in ast.iter_child_nodes(node) if each is not node.test]
            case ast.For() if self._level(node.iter) == SIZE:
                parts = list(node.body)
            case _:
                return False
        leaves = ast.Return | ast.Break | ast.Continue
        return not _is_plain(node) and any(
            self._works(each) or (self._in_model and isinstance(each, leaves))
            for each in _within(parts)
        )

    def _sizes_work(self, node: ast.AST) -> bool:
        if node in self._single:
            return False
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            is_on_card = getattr(self._value(node.value), "is_cuda", False) is True
            return is_on_card and bool(self._level(node.slice))
        if isinstance(node, ast.Call) and (inner := self._inside(node)):
            return inner.steers()
        return isinstance(node, ast.Call | ast.BinOp) and (
            self._works(node) and self._level(node) == SIZE
        )

    def _works(self, node: ast.AST) -> bool:
        """Whether it may allocate on the card."""
        if isinstance(node, ast.BinOp):
            operands = map(self._value, (node.left, node.right))
            return isinstance(node.op, ast.MatMult) or any(map(_is_large, operands))
        if not isinstance(node, ast.Call) or _IDLE.fullmatch(name := _called(node)):
            return False
        if name == "to" and "'cpu'" in map(ast.unparse, node.args):
            return False
        callee, owner = self._value(node.func), self._value(getattr(node.func, "value", node))
        if _MOVES.fullmatch(name) or hasattr(callee, "forward") or _is_large(owner):
            return True
        if isinstance(owner, ModuleType):
            is_placed = any(each.arg == "device" for each in node.keywords)
            if owner.__name__.partition(".")[0] == "torch":
                return (
                    is_placed or self._in_model or any(_is_large(self._value(e)) for e in node.args)
                )
        if inner := self._inside(node, always=True):
            return any(map(inner._works, inner._nodes))
        # What has no value yet may be a layer.
        is_unset = callee is None and isinstance(node.func, ast.Name | ast.Subscript)
        return is_unset and self._in_model and not hasattr(builtins, name)

    def _inside(self, call: ast.Call, *, always: bool = False) -> "_Flow | None":
        """The flow within a function of the user's own, if the value is passed to it."""
        given = [self._level(each) for each in call.args]
        named = {each.arg: self._level(each) for each in call.keywords}
        callee = self._value(call.func)
        function = inspect.unwrap(getattr(callee, "__func__", callee))
        if not (always or any(given) or any(named.values())) or self._depth == _DEEPEST:
            return None
        if not (isinstance(function, FunctionType) and is_users(function.__code__.co_filename)):
            return None
        code = function.__code__
        scope = _scope_of(code, max(line or 0 for _, _, line in code.co_lines()))
        names = code.co_varnames[inspect.ismethod(callee) : code.co_argcount]
        values = dict(zip(names, map(self._value, call.args), strict=False))
        values |= {code.co_varnames[0]: callee.__self__} if inspect.ismethod(callee) else {}
        levels = dict(zip(names, given, strict=False)) | named
        variables = function.__globals__ | values
        return _Flow(scope, variables, levels, self._in_model, self._depth + 1) if scope else None

    def _value(self, node: ast.AST) -> Any:
        """Of a name, with its attributes. For an item it is that of the whole."""
        match node:
            case ast.Name(id=name):
                return self._variables.get(name)
            case ast.Attribute(value=owner, attr=name):
                whole = self._value(owner)
                is_computed = isinstance(inspect.getattr_static(whole, name, None), property)
                return None if is_computed or whole is None else getattr(whole, name, None)
            case ast.Subscript(value=whole):
                return self._value(whole)
        return None


def _of_its_shape(level: int) -> int:
    return VALUE if level == SIZE else CLEAN


def _is_large(value: Any) -> bool:
    """A tensor on the card, of more than one number."""
    return getattr(value, "is_cuda", False) is True and value.ndim > 0


def _is_plain(branch: Any) -> bool:
    """Its worst case is known: all values are finite, and no step is skipped."""
    test = getattr(branch, "test", None)
    is_of_finiteness = test is not None and _OF_FINITENESS.search(ast.unparse(test))
    return bool(is_of_finiteness or _TRAINS.search(ast.unparse(branch)))
