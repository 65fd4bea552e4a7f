"""A program whose kernels reach their headers in each way. It takes the folder that `write` fills."""

import sys
from pathlib import Path


def write(folder, factor=1234.5):
    files = {
        "scale.h": '#include "detail/outer.h"\n#define scale(x) (x * FACTOR)\n',
        "detail/outer.h": f'#pragma once\n#include "../empty.h"\n#include "{folder}/far/factor.h"\n',
        "empty.h": "",
        "far/factor.h": f"#define FACTOR {factor}f\n",
        "host.h": '#include "far/factor.h"\nextern "C" inline float scale(float x) { return x * FACTOR; }\n',
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def main(folder):
    import tilelang
    from scaled import program

    near, whole = Path(folder).name, f'#include "{folder}/scale.h"\n'
    tilelang.compile(program(1), compile_flags=["-include", f"{folder}/scale.h"])
    tilelang.compile(program(2), compile_flags=["-include", f"{near}/scale.h"])
    tilelang.compile(program(3, "#include <scale.h>\n"), compile_flags=[f"-I{near}"])
    tilelang.compile(program(4, whole))
    # TileLang runs the compiler itself for these.
    tilelang.compile(program(5, whole), execution_backend="cython")
    tilelang.compile(program(1), target="c", compile_flags=[f"-include {near}/host.h"])


if __name__ == "__main__":
    main(sys.argv[1])
