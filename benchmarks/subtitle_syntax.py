"""Translate WebVTT files, and check with Chromium's parser that only their text changed.

    python benchmarks/subtitle_syntax.py -m google-t5/t5-small --from en --to de PATH...

A directory stands for the `.vtt` files under it. Each cue must keep its identifier, times,
settings and tree of tags, and must have text if it had text. A file may be refused only if
Chromium rejects it too. The exit status is 1 if any file fails.
"""

import argparse
import shutil
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright

from tulkur import Translator, TulkurError

PARSE_TRACK = """bytes => new Promise(resolve => {
  const describeNode = node => [
    node.nodeName, node.className, node.title, node.lang, node.data,
    [...node.childNodes].filter(child => child.nodeType !== Node.TEXT_NODE).map(describeNode),
  ];
  const describeCue = cue => ({
    settings: JSON.stringify([
      cue.id, cue.startTime, cue.endTime, cue.vertical, cue.snapToLines, cue.line,
      cue.position, cue.size, cue.align, cue.region?.id,
    ]),
    tags: JSON.stringify(describeNode(cue.getCueAsHTML())),
    text: cue.getCueAsHTML().textContent.trim(),
  });
  const element = document.createElement("track");
  element.onload = () => resolve([...element.track.cues].map(describeCue));
  element.onerror = () => resolve(null);
  element.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)], {type: "text/vtt"}));
  document.body.appendChild(document.createElement("video")).append(element);
  element.track.mode = "hidden";
})"""


def parse_track(page: Page, path: Path) -> list[dict[str, str]] | None:
    """Return the cues that Chromium reads, or None if it rejects the file."""
    return page.evaluate(PARSE_TRACK, list(path.read_bytes()))


def check_file(
    page: Page, translator: Translator, path: Path, output_path: Path, counts: Counter[str]
) -> list[str]:
    """Translate `path`, add to `counts`, and return a description of each difference."""
    source_cues = parse_track(page, path)
    try:
        translator.translate_file(path, output_path)
    except TulkurError as error:
        counts["files refused"] += 1
        return [] if source_cues is None else [f"refused: {error}"]
    target_cues = parse_track(page, output_path)
    if source_cues is None or target_cues is None:
        return [] if source_cues == target_cues else ["only one of the two files is valid"]
    if len(source_cues) != len(target_cues):
        return [f"{len(target_cues)} cues, expected {len(source_cues)}"]
    differences = []
    for source, target in zip(source_cues, target_cues, strict=True):
        counts["cues"] += 1
        if source["text"] != target["text"]:
            counts["cues whose text changed"] += 1
        has_same_syntax = all(source[key] == target[key] for key in ("settings", "tags"))
        if has_same_syntax and bool(source["text"]) == bool(target["text"]):
            counts["cues with their syntax"] += 1
        else:
            differences.append(f"{source} became {target}")
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("-m", "--model", default="google-t5/t5-small")
    parser.add_argument("--from", dest="source_language", default="en")
    parser.add_argument("--to", dest="target_language", default="de")
    parser.add_argument("--threads", type=int)
    options = vars(parser.parse_args())
    paths = [
        file
        for path in options.pop("paths")
        for file in (sorted(path.rglob("*.vtt")) if path.is_dir() else [path])
    ]
    translator = Translator(options.pop("model"), **options)
    counts = Counter({"files": len(paths), "files that pass": 0})
    with sync_playwright() as playwright, TemporaryDirectory() as output_directory:
        browser_path = shutil.which("chromium") or shutil.which("chromium-browser")
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        for path in paths:
            differences = check_file(
                page, translator, path, Path(output_directory, "out.vtt"), counts
            )
            for difference in differences:
                print(f"{path}: {difference}")
            if not differences:
                counts["files that pass"] += 1
    for name, count in counts.items():
        print(f"{count:6} {name}")
    sys.exit(0 if counts["files that pass"] == len(paths) else 1)


if __name__ == "__main__":
    main()
