"""A corpus that a short run sees once: the standard library, with whole files held out."""

import argparse
import sysconfig
import zlib
from pathlib import Path

HELD_OUT_ONE_IN = 40
LEFT_OUT = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    library = Path(sysconfig.get_path("stdlib"))
    texts: dict[str, list[bytes]] = {"train": [], "valid": []}
    for path in sorted(library.rglob("*.py")):
        name, content = path.relative_to(library), path.read_bytes()
        if LEFT_OUT.isdisjoint(name.parts) and content.isascii():
            is_held_out = zlib.crc32(name.as_posix().encode()) % HELD_OUT_ONE_IN == 0
            texts["valid" if is_held_out else "train"].append(content)
    folder.mkdir(parents=True, exist_ok=True)
    for split, contents in texts.items():
        size = (folder / f"{split}.txt").write_bytes(b"\n".join(contents))
        print(f"{split}: {len(contents)} files, {size:,} characters")


if __name__ == "__main__":
    main()
