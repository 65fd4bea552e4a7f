"""Choosing the side of a branch whose condition is unknown, so that the program goes on."""

import dis
import functools
import itertools
import math
import re
import sys
import traceback
from collections import Counter
from types import CodeType, FrameType

from tlpool.adapter.simulated_gpu import frames

# Every so often the other side is taken, which ends any loop that waits for a value.
_TURNS = 16
_TURNS_WITHOUT_WHILE = 1024  # a `for` seldom waits, and its checks for NaN must not end it
_LOOK_AHEAD = 400
_ENDS_THE_PROGRAM = re.compile(r"_?exit|abort|x?fail|skip")
_CONDITIONAL = re.compile(r"(?:POP_)?JUMP_\w*IF_(TRUE|FALSE)\w*")
_BEFORE_A_JUMP = ("TO_BOOL", "EXTENDED_ARG", *(["COMPARE_OP"] if sys.version_info >= (3, 13) else []))

_taken: Counter[tuple[CodeType, int]] = Counter()


def choose(frame: FrameType, likely: bool) -> bool:
    """For the truth value that `frame` is asking for."""
    site = frame.f_code, frame.f_lasti
    if (sides := _sides(*site)) is None:
        return likely
    if_false, if_true = sides
    if if_true != if_false:
        return if_true > if_false
    _taken[site] += 1
    if _taken[site] % _TURNS:
        return likely
    stack = (each for each, _ in traceback.walk_stack(frame))
    in_the_test = itertools.takewhile(lambda each: each.f_globals.get("__package__") != "_pytest", stack)
    callers = filter(frames.is_the_programs, in_the_test)
    is_waiting = any(_is_in_while(each.f_code, each.f_lasti) for each in (frame, *callers))
    return likely != (is_waiting or _taken[site] % _TURNS_WITHOUT_WHILE == 0)


def start_afresh() -> None:
    _taken.clear()


@functools.lru_cache(1024)
def _is_in_while(code: CodeType, offset: int) -> bool:
    listed = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    loops = [x.argval for x in listed if "BACKWARD" in x.opname and x.argval <= offset <= x.offset]
    return any(next(x for x in listed if x.offset >= start).opname != "FOR_ITER" for start in loops)


@functools.lru_cache(1024)
def _sides(code: CodeType, offset: int) -> tuple[float, float] | None:
    """How far the function can get before it fails, if the value is false and if it is true."""
    listed = list(dis.get_instructions(code))
    index = {instruction.offset: number for number, instruction in enumerate(listed)}
    at = index[max(start for start in index if start <= offset)]
    while listed[at].opname in _BEFORE_A_JUMP:
        at += 1
    if not (jump := _CONDITIONAL.fullmatch(listed[at].opname)):
        return None
    jumped, stayed = (_reach(listed, index, start) for start in (index[listed[at].argval], at + 1))
    return (stayed, jumped) if jump[1] == "TRUE" else (jumped, stayed)


def _reach(listed: list[dis.Instruction], index: dict[int, int], start: int) -> float:
    """The number of instructions on the ways from `start`, or infinity unless each way ends in a failure."""
    seen, pending, fails = set(), [start], False
    while pending:
        if (at := pending.pop()) in seen:
            continue
        seen.add(at)
        name, value = listed[at].opname, listed[at].argval
        if name.startswith("RETURN_") or len(seen) > _LOOK_AHEAD:
            return math.inf
        is_lookup = name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
        if name in ("RAISE_VARARGS", "RERAISE") or (is_lookup and _ENDS_THE_PROGRAM.fullmatch(value)):
            fails = True
            continue
        if listed[at].opcode in dis.hasjrel:
            pending.append(index[value])
        if not name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
            pending.append(at + 1)
    return len(seen) if fails else math.inf
