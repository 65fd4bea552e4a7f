"""Copies of the newest TileLang, with another version number or with edits."""

import os
import shutil

from tlpool.adapter.releases import known


def make(folder, version, edits=None):
    """`edits` maps a glob in the package to replacements. Only what they change is really copied."""
    source, package = known.package_folder(), folder / "tilelang"

    def link(place):
        # TileLang finds its libraries from its own files' real paths, so only its Python is walked.
        (package / place).mkdir(parents=True)
        for path in (source / place).iterdir():
            if path.suffix == ".py":
                shutil.copy2(path, package / place)
            elif path.name == "__pycache__":
                shutil.copytree(path, package / place / path.name)
            elif path.is_dir() and path.name not in ("3rdparty", "lib", "src"):
                link(os.path.join(place, path.name))
            else:
                (package / place / path.name).symlink_to(path)

    link("")
    for pattern, replacements in (edits or {}).items():
        files = [file for file in package.glob(pattern) if file.resolve().is_relative_to(package.resolve())]
        for old, new in replacements.items():
            having = [file for file in files if old in file.read_text()]
            assert having, old
            for file in having:
                file.write_text(file.read_text().replace(old, new))
    metadata = folder / f"tilelang-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: tilelang\nVersion: {version}\n")
    return folder
