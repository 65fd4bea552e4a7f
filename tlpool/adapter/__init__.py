"""All that knows TileLang's and torch's names.

`environment`, `toolchain`, `pickling`, `load`, `versions`, `attach` and `deferred` run in the caller,
and import neither at the top. The other modules run in a worker's processes or in a recorded program.
"""
