"""The standard library's native functions, beyond numbers and containers."""

from __future__ import annotations

import builtins
import sys
import weakref
from typing import TYPE_CHECKING, Any

from firesteel.capture.breaks import Break, Raised
from firesteel.capture.heap import Opaque
from firesteel.capture.natives.containers import COMBINATORIAL
from firesteel.capture.natives.numbers import pure
from firesteel.capture.natives.objects import holder
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.core.expressions import call
from firesteel.core.premises import import_error, premise
from firesteel.interpreter import MISSING, Call, Frame

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

native("re.Pattern.*", "re.Match.*", "sys.intern", "_string.*", "unicodedata.*", "_struct.calcsize")(pure)
python("re", "_compile _compile_repl _compile_template")(pure)
native(*members("builtins", "sum compile"), "posix._path_normpath", "posix._path_splitroot_ex")(pure)
native(*[f"itertools.{name}.__call__" for name in COMBINATORIAL])(pure)
native(*members("_struct", "pack unpack"), *members("_json", "encode_basestring encode_basestring_ascii"))(pure)


@native("_thread.get_ident", "posix.getpid", *members("sys", "getrecursionlimit getfilesystemencoding"))
def query(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A function that reads outside state and changes nothing."""
    if kwargs:
        return tracer.observe(_with_keywords, function, args, tuple(kwargs.items()))
    return tracer.observe(function, *args)


def _with_keywords(function: Any, args: Args, keywords: tuple[tuple[str, Any], ...]) -> Any:
    return function(*args, **dict(keywords))


python("os", "getenv _Environ.__getitem__")(query)
python("threading", "current_thread main_thread")(query)
native("_abc.get_cache_token", *members("sys", "gettrace getprofile is_finalizing"), "posix.getcwd")(query)


@native("builtins.__import__")
@python("importlib", "import_module")
def _import(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A module is imported at trace time, once, as it would be by the first call."""
    args = tuple(map(tracer.concrete, args))
    try:
        module = tracer.real(function, *args, **kwargs)
    except Raised as raised:
        _note_import(tracer, function, args, kwargs, type(raised.error).__name__)
        raise
    _note_import(tracer, function, args, kwargs, None)
    name = getattr(module, "__name__", "")
    if sys.modules.get(name) is module:
        tracer.heap.get_item(sys.modules, name)
    return module


def _note_import(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs, error: str | None) -> None:
    """A process that loads the segment makes the same import at this point, and it must end in the same way."""
    if function is builtins.__import__:
        given = dict(zip(("name", "globals", "locals", "fromlist", "level"), args)) | kwargs
        package = dict.get(given.get("globals") or {}, "__package__")
        request = given.get("name"), package, tuple(given.get("fromlist") or ()), given.get("level", 0)
    else:
        name = args[0] if args and type(args[0]) is str else ""
        request = name.lstrip("."), [*args, None, None][1], (), len(name) - len(name.lstrip("."))
    test = call(import_error, *request).equals(error)
    tracer.guards.require(*premise(f"importing {request[0]} {'raises ' + error if error else 'succeeds'}", test))


@native("weakref.ReferenceType.__call__", "weakref.KeyedRef.__call__")
def _weak_reference(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    heap = tracer.heap
    if function is not weakref.ref:
        return tracer.observe(function) if heap.is_old(function) else heap.made[id(function)].recipe.args[0]  # type: ignore[union-attr]
    if len(args) == 1 and id(args[0]) in tracer.guards.origins:
        return tracer.observe(function, *args)
    # The trace's own reference must not call back, and with a callback it is a new object.
    reference = tracer.real(function, *args[:1], _ignore, *args[2:], **kwargs)
    return heap.make(reference, Call(function, args))


def _referent(proxy: Any) -> Any:
    """A proxy has no way to give its referent, but a method that is read through it is bound to that."""
    return proxy.__sizeof__.__self__


@native(*[f"weakref.{kind}ProxyType.*" for kind in ("", "Callable")])
def _through_proxy(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(function) is weakref.CallableProxyType:
        return Call(tracer.observe(_referent, function), args, kwargs)
    forward = {"__getattribute__": getattr, "__setattr__": setattr, "__bool__": bool}.get(function.__name__)
    if forward is None:
        raise Break("native-call", f"{function.__name__} is used through a weak proxy")
    return Call(forward, (tracer.observe(_referent, args[0], path=tracer.heap.path(args[0])), *args[1:]))


def _ignore(reference: Any) -> None:
    pass


@native(*members("weakref.ReferenceType", "__hash__ __eq__ __ne__"))
def _compare_references(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return (query if all(map(tracer.heap.is_old, args)) else holder)(tracer, function, args, kwargs)


@native(*[f"operator.{name}" for kind in ("item", "attr") for name in members(f"{kind}getter", "__call__ __reduce__")])
@native(*members("operator.methodcaller", "__call__ __reduce__"))
def _getter(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(function, type):
        return holder(tracer, function, tuple(map(tracer.concrete, args)), kwargs)
    return (query if tracer.heap.is_old(args[0]) else holder)(tracer, function, args, kwargs)


@native(*members("re.Pattern", "sub subn"))
def _substitute(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) < 2 or not callable(args[1]):
        return pure(tracer, function, args, kwargs)

    def replace(found: Any) -> Any:
        return tracer.concrete(tracer.run(args[1], (found,)))

    kwargs = {name: tracer.plain(value, function) for name, value in kwargs.items()}
    return tracer.real(function, args[0], replace, *tracer.plain(args[2:], function), **kwargs)


@native("posix.fspath")
def _path_text(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and tracer.class_attribute(tracer.type_of(args[0]), "__fspath__") is not MISSING:
        return Call(tracer.class_attribute(tracer.type_of(args[0]), "__fspath__"), args)
    return pure(tracer, function, args, kwargs)


@native("sys.exc_info", "sys.exception")
def _handled_outside(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Reached only where no frame of the trace is handling an exception."""
    if len(tracer.machines) > 1 and any(machine.handled() is not None for machine in tracer.machines):
        raise Break("native-call", "the exception being handled is read beneath native code")
    return tracer.observe(function)


class _FrameView(Opaque):
    """Enough of a frame to find the caller's module, which is what `namedtuple` and its like want."""

    def __init__(self, frame: Frame) -> None:
        super().__init__("a frame object")
        self.f_globals, self.f_code, self.f_lineno = frame.globals, frame.code, frame.line

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


@python(__name__, "_FrameView.__getattr__")
def _rest_of_frame(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    raise Break("native-call", f"the {args[1]} of a frame is read", step=tracer.heap.made[id(args[0])].step)


@native("sys._getframe")
def _get_frame(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    frames = [frame for frame in tracer.frames() if not frame.is_twin]
    depth = tracer.concrete(args[0]) if args else 0
    if type(depth) is not int or not 0 <= depth < len(frames):
        raise Break("native-call", "the program looks at a frame outside the compiled call")
    return tracer.heap.make(_FrameView(frames[-1 - depth]))
