import linecache

from tlpool import Job
from tlpool.adapter.user_code import pickling

TEXT = (
    "# a long file\n" * 5000 + "class Shape: pass\ndef kernel(shape, n): return isinstance(shape, Shape), n\n"
)


def test_jobs_by_value_share_their_kernel_and_its_text_and_each_loads_alone(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (len(TEXT), None, TEXT.splitlines(True), "<cell>"))
    cell = {"__name__": "__main__"}
    exec(compile(TEXT, "<cell>", "exec"), cell)
    pickled = [pickling.dumps(Job(Job(cell["kernel"], (cell["Shape"](), n)))) for n in range(200)]
    held = {id(part): len(part) for each in pickled for part in each.parts}
    assert len(TEXT) < sum(held.values()) < 2 * len(TEXT) + 200 * 500

    del linecache.cache["<cell>"]
    factory = pickling.loads(pickled[7].data).kernel
    assert factory.kernel(*factory.args) == (True, 7)
    assert "".join(linecache.getlines("<cell>")) == TEXT
