import pytest

from tlpool.adapter.user_code.tracebacks import explain


def test_a_cells_frames_are_shown_and_those_of_tvms_native_code_are_not():
    native = compile("raise ValueError('no layout')", "<unknown>", "exec")
    with pytest.raises(ValueError) as caught:
        exec(compile("exec(native)", "<cell 3>", "exec"), {"native": native})
    text = explain(caught.value)
    assert text.startswith("ValueError: no layout") and "<cell 3>" in text and "<unknown>" not in text
