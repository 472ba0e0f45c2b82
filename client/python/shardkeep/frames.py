"""Does for the iterator of a `for` loop what the iterator protocol has no means for.

An iterator is closed alike by a `break` and by an exception, cannot raise at that point, and cannot
end the iteration that is under way. These functions use the interpreter's interface for debuggers
instead. Each may find that it cannot help, and its callers are safe without it.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any


def _operation_of(frame: FrameType) -> str:
    codes = frame.f_code.co_code[frame.f_lasti :: 2]
    return next(dis.opname[code] for code in codes if code != dis.EXTENDED_ARG)


def _caller_at(*operations: str) -> FrameType | None:
    """Returns the frame that drives the calling generator, if it is at one of these operations.

    Generators in between, such as a progress bar's, are passed over.
    """
    frame: FrameType | None = sys._getframe(2)
    found = None
    while frame is not None:
        if _operation_of(frame) in operations:
            found = frame
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
        frame = frame.f_back
    return found


def breaking_frame() -> FrameType | None:
    """Returns the frame whose `break` or `return` is closing the generator that calls this."""
    return _caller_at("POP_TOP", "POP_ITER")  # These discard an iterator, and cannot raise.


def looping_frame() -> FrameType | None:
    """Returns the frame whose `for` statement has resumed the generator that calls this."""
    return _caller_at("FOR_ITER")


def _trace(frame: FrameType, is_done: Callable[[str], bool]) -> Callable[[], None]:
    """Reports the frame's events until `is_done` says so, and returns what ends that sooner."""
    earlier, earlier_local = sys.gettrace(), frame.f_trace

    def stop() -> None:
        if frame.f_trace is on_event:
            frame.f_trace = earlier_local
            sys.settrace(earlier)

    def on_event(_: FrameType, event: str, __: Any) -> Any:
        if is_done(event):
            stop()

    frame.f_trace = on_event
    sys.settrace(lambda *_: None)  # A frame's own function is called only while one is set here.
    return stop


def raise_in(frame: FrameType, error: BaseException) -> None:
    """Raises the error in the frame, before its next line."""

    def fail(_: str) -> bool:
        raise error

    _trace(frame, fail)


def _lines_in_blocks(code: CodeType, loop: int) -> set[int | None]:
    """Returns the lines of the `try` and `with` blocks, but for those around the `loop` offset."""
    bytecode: Any = dis.Bytecode(code)
    if hasattr(bytecode, "exception_entries"):
        blocks = [(entry.start, entry.end, entry.target) for entry in bytecode.exception_entries]
    else:  # Python 3.10 has no table of them.
        setups = (each for each in bytecode if each.opname in ("SETUP_FINALLY", "SETUP_WITH"))
        blocks = [(setup.offset, setup.argval + 1, setup.argval) for setup in setups]
    around = {handler for start, end, handler in blocks if start <= loop < end}
    inner = [(start, end) for start, end, handler in blocks if handler not in around]
    return {
        line
        for first, last, line in code.co_lines()
        if any(start < last and first < end for start, end in inner)
    }


class ForStatement:
    """Stands for the `for` statement that a frame is at when this is made."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._line, self._offset = frame.f_lineno, frame.f_lasti

    def start_over(self, pending: list[Any], item: Any) -> Callable[[], None]:
        """Leaves the loop's body at its next line, and runs the whole statement again.

        If the frame is in a `try` or `with` block, that runs to its end first. `item` is added to
        `pending` as the body is left. Returns a function that cancels this.
        """
        frame = self._frame
        blocked = _lines_in_blocks(frame.f_code, self._offset)
        if frame.f_lineno not in blocked:
            blocked.clear()

        def jump(event: str) -> bool:
            if event == "line" and frame.f_lineno != self._line:
                if frame.f_lineno in blocked:
                    return False
                pending.append(item)  # The jump itself closes the statement's iterator.
                try:
                    frame.f_lineno = self._line  # type: ignore[misc]
                except ValueError:  # The interpreter refuses it.
                    pending.remove(item)
            return True

        return _trace(frame, jump)
