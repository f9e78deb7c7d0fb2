"""OpusFilter as a peer, in an environment with py3langid<0.4; $OPUSFILTER names its command."""

import json
import os
import subprocess

from common import call_with_timing

OPUSFILTER = os.environ.get("OPUSFILTER", "opusfilter")
RULES = [
    {"LengthFilter": {"unit": "word", "min_length": 1, "max_length": 100}},
    {"LengthRatioFilter": {"unit": "word", "threshold": 3}},
    {"LongWordFilter": {"threshold": 40}},
    {"HtmlTagFilter": {}},
    {"TerminalPunctuationFilter": {}},
    {"NonZeroNumeralsFilter": {}},
    {"CharacterScoreFilter": {"scripts": ["Latin", "Latin"], "thresholds": [1, 1]}},
    {"LangidFilter": {"languages": ["en", "fr"], "thresholds": [0, 0]}},
]


def run(corpus_paths, output_directory, job_count):
    """Return the seconds for its rules, and for fitting and scoring with eflomal on the rest.

    The scoring step also fits eflomal, which is faster than the usual two steps with saved priors.
    """
    filtered_names = ["passed.en", "passed.fr"]
    filter_parameters = {
        "inputs": list(map(str, corpus_paths)),
        "outputs": filtered_names,
        "filters": RULES,
        "n_jobs": job_count,
    }
    score_parameters = {
        "inputs": filtered_names,
        "output": "scores.jsonl",
        "filters": [{"WordAlignFilter": {}}],
    }
    steps = [
        {"type": "filter", "parameters": filter_parameters},
        {"type": "score", "parameters": score_parameters},
    ]
    config = {"common": {"output_directory": str(output_directory)}, "steps": steps}
    config_path = output_directory / "opusfilter.yaml"
    config_path.write_text(json.dumps(config))
    command = [OPUSFILTER, "--overwrite", config_path]
    seconds, _ = call_with_timing(subprocess.run, command, check=True, capture_output=True)
    return seconds
