"""The tutorial and the recipes, followed word for word on a machine with no GPU."""

import contextlib
import re
from xml.etree import ElementTree

import pytest

from tests.support import manual, s3

pytestmark = pytest.mark.slow


def without_what_varies(line):
    line = re.sub(r"[\d.]+ (s|min|kB)\b|\b[0-9a-f]{12}\b", "?", line)
    return " ".join(line.split())


def follow(page, shell):
    """Gives all that was printed. A block of text must be in the output of the command before it."""
    outputs = []
    for example in manual.EXAMPLES:
        if example.page != page or example.is_excused:
            continue
        if example.language == "sh":
            outputs.append(shell.run(example.text))
        elif example.language == "text":
            shown = set(map(without_what_varies, example.text.splitlines()))
            assert shown <= set(map(without_what_varies, outputs[-1].splitlines())), outputs[-1]
        else:
            (shell.folder / example.file).write_text(example.text)
    return "".join(outputs)


def test_the_tutorial_and_the_recipes_work_as_they_are_written(tmp_path):
    folder = tmp_path / "my folder"
    folder.mkdir()

    def new_shell(name, **settings):
        return manual.Shell(folder, tmp_path / name, **settings)

    shell = new_shell("tutorial")
    (repro,) = re.findall(r"tlpool repro .*", follow("tutorial.md", shell))
    assert "Traceback" in shell.run(f"{repro}  # exits with 1")
    assert (folder / "report.html").exists()

    assert "2 built" in follow("ci.md", new_shell("ci"))
    assert ElementTree.parse(folder / "kernels.xml").getroot().get("failures") == "0"

    assert "3 built" in follow("serving.md", new_shell("serving"))

    with contextlib.ExitStack() as stack:
        bucket = {"BUCKET": folder / "bucket"}
        if s3.WEED.exists():
            server = stack.enter_context(s3.server())
            bucket = {"BUCKET": server.url(), **server.variables()}
        assert "3 built" in follow("fleet.md", new_shell("fleet", **bucket))
    assert len(list(folder.glob("pod-cache/*/*/kernels/*"))) == 3
