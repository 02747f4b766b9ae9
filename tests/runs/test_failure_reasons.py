import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import TUNED_RUN
from staged_runs import refused

from kernelkiln.cli import show
from kernelkiln.records import Attempt, Kernel
from kernelkiln.runs.views.failure_reasons import demangled, reason_pieces


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Z8bar_initj+0x210", "bar_init"),
        ("_ZL4helpPf", "help"),
        ("_ZN2ns3Row4loadEv", "ns::Row::load"),
        ("_ZNK3RowILi4EE3sumEv", "Row<4>::sum"),
        ("_ZN12_GLOBAL__N_14foldEPf", "(anonymous namespace)::fold"),
        ("_Z4foldIfLb1ELin3E13__nv_bfloat16EvPT_", "fold<float, true, -3, __nv_bfloat16>"),
        ("_Z4foldILi2E3VecIfEEvv", "fold<2, …>"),
        ("_ZN3RowC2Ev", "Row::…"),
        ("_Z99short", "_Z99short"),
        ("SIZE_Z3abc and _ZERO", "SIZE_Z3abc and _ZERO"),
    ],
)
def test_a_symbol_gets_its_name_in_the_source(symbol, name):
    assert demangled(f"at {symbol} in") == f"at {name} in"


@given(st.from_regex(r"[a-z_][a-z_0-9]{0,20}", fullmatch=True), st.lists(st.integers(-9999, 9999), min_size=1))
def test_a_template_keeps_its_numbers(name, numbers):
    arguments = "".join(f"Li{number}E".replace("-", "n") for number in numbers)
    assert demangled(f"_Z{len(name)}{name}I{arguments}EvPf") == f"{name}<{', '.join(map(str, numbers))}>"


@given(st.text("NKLIEif0129ab_", max_size=30))
def test_any_symbol_leaves_the_text_around_it(code):
    text = demangled(f"at _Z{code} in")
    assert text.startswith("at ") and text.endswith(" in") and text != "at  in"


def test_each_tools_way_to_name_a_line_is_linked_if_the_line_exists():
    reason = 'kernel.cu(2): x; kernel.cu:3; File "model.py", line 1; kernel.cu:99; mykernel.cu:1; other.cu:1'
    code = Kernel(files={"kernel.cu": "a\nb\nc", "model.py": "a"})
    pieces = reason_pieces(Attempt(id=7, task="t", origin="seed", kernel=code, verdict=refused(reason=reason)), 7)
    assert "".join(text for text, _ in pieces) == reason
    assert [line for _, line in pieces if line] == [(7, "kernel.cu", 2), (7, "kernel.cu", 3), (7, "model.py", 1)]


def test_the_terminal_demangles_names_and_says_which_attempt_has_the_tuned_values(capsys):
    for number in ("102", "89"):
        show.command(TUNED_RUN, number)
    text = capsys.readouterr().out
    assert "at ragged_consumer<4, 1023, 8, 1> in" in text and "Attempt 100 has the tuned values." in text
