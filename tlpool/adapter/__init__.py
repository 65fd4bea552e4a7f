"""All that knows TileLang's and torch's names.

`environment`, `toolchain`, `upstream`, `pickling`, `load` and `deferred` run in the caller, and import
neither at the top. Most other modules run in a worker's processes or in a recorded program.
"""
