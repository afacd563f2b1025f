"""Turns Tiny Shakespeare into a text for each of four speakers, and one of their held-out speeches."""

import argparse
from pathlib import Path

SPEAKERS = {"gloucester": "GLOUCESTER", "vincentio": "DUKE VINCENTIO", "romeo": "ROMEO", "petruchio": "PETRUCHIO"}


def speeches(source: Path) -> dict[str, tuple[str, str]]:
    """For each speaker, the first nine tenths of their speeches and the rest. Their names are left out."""
    labelled = [speech.strip("\n").partition(":\n") for speech in source.read_text(encoding="utf-8").split("\n\n")]
    texts = {}
    for name, label in SPEAKERS.items():
        own = [f"{words}\n\n" for speaker, _, words in labelled if speaker == label and words]
        if not own:
            raise ValueError(f"{source} has no speech by {label}.")
        kept = len(own) * 9 // 10
        texts[name] = "".join(own[:kept]), "".join(own[kept:])
    return texts


def prepare(source: Path, out: Path) -> None:
    texts = speeches(source)
    out.mkdir(parents=True, exist_ok=True)
    for name, (kept, _) in texts.items():
        (out / f"{name}.txt").write_text(kept, encoding="utf-8")
    (out / "new_speeches.txt").write_text("".join(held_out for _, held_out in texts.values()), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="Tiny Shakespeare's input.txt")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data", help="where to write the texts")
    arguments = parser.parse_args()
    try:
        prepare(arguments.source, arguments.out)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\nThe README beside this script says where to get the data.")
    print(f"Wrote {len(SPEAKERS)} speakers' texts and new_speeches.txt to {arguments.out}")
