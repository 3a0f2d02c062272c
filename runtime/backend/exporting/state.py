"""Puts back whatever Python state a traced function can reach, such as a cache that it fills with fakes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import operator
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from functools import partial
from typing import Any

import torch

from tilewright.compiler.collector import collector_paused

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "triton", "tilewright"}
# A library's objects that keep the user's data in their attributes. Others, such as a queue, are left alone.
_PLAIN_HOLDERS = (
    *(torch.nn.Module, torch.Tensor, torch.distributions.Distribution, torch.distributions.Transform),
    *(types.SimpleNamespace, argparse.Namespace, threading.local),
    *(MutableMapping, MutableSequence, MutableSet),
)
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
_SEEDERS = (torch.manual_seed, torch.seed, torch.set_rng_state)
_WRAPPED = ("__self__", "__func__", "func", "args", "keywords", "fget", "fset")
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, staticmethod, classmethod),
    *(partial, property, functools.cached_property),
)
_CONSTRUCTION = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__")
_ABSENT = object()


@contextlib.contextmanager
def state_restored(*roots: object) -> Iterator[None]:
    """Covers what `roots` hold, and the closures and globals that their code names, but not libraries."""
    snapshot = _Snapshot(roots)
    try:
        yield
    finally:
        for restore in snapshot.restorers:
            restore()


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


class _Snapshot:
    @collector_paused
    def __init__(self, roots: Iterable[object]) -> None:
        self.restorers: list[Callable[[], object]] = []
        self._names = {"forward", "backward", "setup_context"}  # that the code uses
        self._methods: dict[str, list[object]] = defaultdict(list)  # which wait for their name to be used
        seen, pending = dict[int, object](), list(roots)
        while pending:
            if type(each := pending.pop()) not in _ATOMS and id(each) not in seen:
                seen[id(each)] = each
                pending += self._record(each)

    def _record(self, holder: Any) -> Iterator[object]:
        """Yields what `holder` holds. It avoids `isinstance`, for which a proxy may run code."""
        kind = type(holder)
        if issubclass(kind, dict):
            self.restorers.append(partial(_restore_dict, holder, before := dict(dict.items(holder))))
            yield from (*before, *before.values())
        elif issubclass(kind, list | set | deque):
            self.restorers.append(partial(_restore_collection, holder, members := list(holder)))
            yield from members
        elif issubclass(kind, tuple | frozenset):
            yield from holder
        elif issubclass(kind, weakref.ref):  # what it names then lives until its entry is put back
            yield weakref.ref.__call__(holder)
        elif kind is types.FunctionType:
            yield from self._function(holder)
        elif kind is types.CellType:
            yield from self._attributes(holder, ["cell_contents"])
        elif issubclass(kind, _WRAPPERS):
            yield from (getattr(holder, name, None) for name in _WRAPPED)
        elif kind is functools._lru_cache_wrapper:
            self.restorers.append(partial(_clear_if_filled, holder, holder.cache_info().misses))
            yield holder.__wrapped__
        elif issubclass(kind, type) and not _is_library(holder.__module__):
            self.restorers.append(partial(_restore_class, holder, before := dict(vars(holder))))
            yield from (*holder.__bases__, *self._members(before))
        elif issubclass(kind, torch.Tensor) and holder.is_leaf:
            yield from self._attributes(holder, ["grad", "requires_grad"])
        elif _is_library(kind.__module__):
            self._generator(holder)
        if issubclass(kind, _PLAIN_HOLDERS) or not (_is_library(kind.__module__) or issubclass(kind, type)):
            slots = (n for base in kind.__mro__[:-1] for n, v in vars(base).items() if _is_slot(base, v))
            yield from self._attributes(holder, () if _is_library(kind.__module__) else slots)
            yield from (kind, getattr(holder, "__dict__", None) if kind.__dictoffset__ else None)

    def _members(self, members: Mapping[str, object]) -> Iterator[object]:
        """Of a class. Most methods of a large framework are never called, and would lead to all of it."""
        for name, member in members.items():
            is_method = issubclass(type(member), (types.FunctionType, *_WRAPPERS))
            is_implicit = name.startswith("__") and name not in _CONSTRUCTION
            if is_method and not is_implicit and name not in self._names:
                self._methods[name].append(member)
            elif name != "__annotations__":
                yield member

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        yield from (
            function.__closure__ or ()
        )  # which is where a library's decorator keeps the user's function
        if function in _SEEDERS:
            yield from (torch.default_generator, *torch.cuda.default_generators)
        if _is_library(function.__globals__.get("__name__")):
            return
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        names, scopes = _names_in(function.__code__), [function.__globals__]
        self._names |= names
        yield from (method for name in names for method in self._methods.pop(name, ()))
        for scope in scopes:
            before = {name: scope.get(name, _ABSENT) for name in names}
            if not _is_library(scope.get("__name__")):
                self.restorers.append(partial(_restore_globals, scope, before))
            for value in before.values():
                if not issubclass(type(value), types.ModuleType):
                    is_state = not _is_library(scope.get("__name__")) or callable(value)
                    yield value if is_state else None
                elif not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))

    def _attributes(self, holder: object, names: Iterable[str]) -> Iterable[object]:
        before = {name: _attribute(holder, name) for name in names}
        if before:
            self.restorers.append(partial(_restore_attributes, holder, before))
        return before.values()

    def _generator(self, holder: Any) -> None:
        """Of random numbers: Python's, torch's or NumPy's."""
        for get, put in (("getstate", "setstate"), ("get_state", "set_state")):
            if all(hasattr(type(holder), name) for name in (get, put)):
                with contextlib.suppress(NotImplementedError):  # the system's has no state
                    self.restorers.append(partial(getattr(holder, put), getattr(holder, get)()))
        if hasattr(type(holder), "bit_generator"):
            self.restorers.append(partial(setattr, holder.bit_generator, "state", holder.bit_generator.state))


def _is_slot(owner: type, member: object) -> bool:
    return type(member) is types.MemberDescriptorType and "__slots__" in vars(owner)


def _attribute(holder: object, name: str) -> object:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the latter for an empty cell
        return _ABSENT


def _changes(now: Mapping[Any, object], before: Mapping[Any, object]) -> list[tuple[Any, object]]:
    added = [(key, _ABSENT) for key in list(now) if key not in before]
    return added + [(key, value) for key, value in before.items() if now.get(key, _ABSENT) is not value]


def _restore_dict(holder: dict[Any, object], before: Mapping[Any, object]) -> None:
    for key, value in _changes(dict(dict.items(holder)), before):
        if value is _ABSENT:
            del holder[key]
        else:
            holder[key] = value


def _restore_globals(scope: dict[str, object], before: Mapping[str, object]) -> None:
    """A module that was imported meanwhile stays, as `sys.modules` has it."""
    for name, value in before.items():
        if (now := scope.get(name, _ABSENT)) is value or issubclass(type(now), types.ModuleType):
            continue
        if value is _ABSENT:
            del scope[name]
        else:
            scope[name] = value


def _restore_collection(holder: Any, before: list[object]) -> None:
    if len(holder) != len(before) or any(map(operator.is_not, holder, before)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before)


def _restore_class(holder: type, before: Mapping[str, object]) -> None:
    for name, value in _changes(vars(holder), before):
        if value is _ABSENT:
            delattr(holder, name)
        else:
            setattr(holder, name, value)


def _restore_attributes(holder: object, before: Mapping[str, object]) -> None:
    for name, value in _changes({name: _attribute(holder, name) for name in before}, before):
        if value is _ABSENT:
            object.__delattr__(holder, name)
        else:
            object.__setattr__(holder, name, value)


def _clear_if_filled(cache: Any, misses: int) -> None:
    """`functools` cannot remove one entry."""
    if cache.cache_info().misses != misses:
        cache.cache_clear()
