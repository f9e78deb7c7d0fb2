"""The entry point for ranks 1 and above of `tulkur train --devices N`."""

import json
import sys
from pathlib import Path

from tulkur.errors import TulkurError
from tulkur.training.settings import TrainingSettings
from tulkur.training.train import run_worker

if __name__ == "__main__":
    _, output_directory, settings_json = sys.argv
    try:
        run_worker(Path(output_directory), TrainingSettings(**json.loads(settings_json)))
    except TulkurError, KeyboardInterrupt:
        sys.exit(1)  # rank 0 reports the error
