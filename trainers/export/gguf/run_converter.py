"""`python run_converter.py LLAMA_CPP METADATA ARGUMENT...`: runs llama.cpp's converter, and sets some of its metadata.

The converter guesses the stop tokens and whether a prompt begins with a token, and has no option to be told. METADATA
is a JSON file that maps names of its writer's methods to their arguments.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    folder, metadata = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes())
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    from conversion import ModelBase
    from gguf import GGUFWriter

    # A layer that predicts several tokens was not trained, and the converter would otherwise insist on one.
    ModelBase.no_mtp = True
    write_header = GGUFWriter.write_header_to_file

    def write_header_with_metadata(writer: Any, *arguments: Any, **options: Any) -> None:
        for method, value in metadata.items():
            getattr(writer, method)(value)
        write_header(writer, *arguments, **options)

    GGUFWriter.write_header_to_file = write_header_with_metadata
    sys.argv[:3] = [str(folder / "convert_hf_to_gguf.py")]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
