"""Recognising the code that `dataclasses` writes and runs while a trace defines a class.

Linen's lifted transformations, such as `nn.scan`, define one at every call. That code is run with the globals of the
user's module, so it looks like the user's, but it follows from the class and its bases alone.
"""

import dataclasses
from collections.abc import Iterator
from types import CodeType, FrameType

# Of the methods that it writes, those that only store what they are given.
_SETUP = frozenset({"<module>", "__create_fn__", "__init__", "__setattr__"})


def class_defined_by(frame: FrameType) -> type | None:
    """The class, if the frame runs the source that has just been written for its methods."""
    caller = frame.f_back
    is_source = frame.f_code.co_name == "<module>" and frame.f_code.co_filename == "<string>"
    if not is_source or caller is None or caller.f_globals is not vars(dataclasses):
        return None
    return _class_in_the_making(caller)


def setup_code(code: CodeType) -> Iterator[CodeType]:
    """The parts of that source that define the methods and fill an instance."""
    if code.co_name in _SETUP:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from setup_code(constant)


def writes_docstring(frame: FrameType) -> bool:
    """Whether it is the `repr` of a default, for the signature that a new dataclass gets as its docstring."""
    return frame.f_code.co_name == "__repr__" and _class_in_the_making(frame) is not None


def fields_made_as_sets(frame: FrameType) -> list[str]:
    """If the frame begins an instance of a dataclass, the fields whose factory is `set`."""
    code = frame.f_code
    if code.co_name != "__init__" or code.co_filename != "<string>" or not code.co_argcount:
        return []
    cls = type(frame.f_locals[code.co_varnames[0]])
    if not dataclasses.is_dataclass(cls):
        return []
    return [field.name for field in dataclasses.fields(cls) if field.default_factory is set]


def _class_in_the_making(frame: FrameType | None) -> type | None:
    while frame is not None:
        if frame.f_code.co_name == "_process_class" and frame.f_globals is vars(dataclasses):
            return frame.f_locals["cls"]
        frame = frame.f_back
    return None
