"""What a command line owes before any work: help, its version, and completion."""

import importlib.metadata
import re
import shlex
import sys

import pytest

from tests.support import commands, stock


@pytest.mark.parametrize("name", commands.by_name())
def test_help_ends_with_an_example_that_parses(name):
    command = commands.by_name()[name]
    example = re.fullmatch(r"Example: tlpool (.*?)( > \S+)?", command.epilog)[1]
    assert command.help and commands.parse(shlex.split(example)).startswith(name)
    assert all(each.help for each in command.params)


def test_help_imports_only_the_command_line():
    printed = stock.python(
        f"""
        import contextlib, sys
        before = set(sys.modules)
        from tlpool.cli import main
        for name in {list(commands.by_name())}:
            sys.argv = ["tlpool", *name.split(), "--help"]
            with contextlib.suppress(SystemExit):
                main()
        print(*(set(sys.modules) - before))
        """
    )
    assert printed.count("Example: tlpool") == len(commands.by_name())
    modules = printed.splitlines()[-1].split()
    libraries = {name.partition(".")[0] for name in modules if name[0] != "_"} - sys.stdlib_module_names
    assert libraries <= {"tlpool", "typer", "click", "shellingham", "annotated_doc", "typing_extensions"}
    assert {name.split(".")[1] for name in modules if name.startswith("tlpool.")} == {
        "cli",
        "errors",
        "wording",
    }


def test_the_version_is_the_distributions():
    assert commands.tlpool("--version").stdout == f"tlpool {importlib.metadata.version('tlpool')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("wa", ["warm"]),
        ("cache pr", ["prune"]),
        ("warm --cac", ["--cache-dir"]),
        ("warm -g h2", ["h20", "h200"]),
    ],
)
def test_a_shell_can_complete_commands_flags_and_gpus(typed, offered):
    asked = {"COMP_WORDS": f"tlpool {typed}", "COMP_CWORD": len(typed.split())}
    assert sorted(commands.tlpool(_TLPOOL_COMPLETE="complete_bash", **asked).stdout.split()) == offered


def test_an_accent_does_not_end_a_run_whose_output_is_ascii(tmp_path):
    (tmp_path / "café").mkdir()
    done = commands.tlpool("cache", "ls", "--cache-dir", tmp_path / "café", PYTHONIOENCODING="ascii")
    assert "caf\\xe9" in done.stdout
