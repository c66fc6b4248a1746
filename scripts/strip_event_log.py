#!/usr/bin/env python3
"""Copy a Zstandard event log without the parts that spillbench does not read, to make a test fixture.

Usage: strip_event_log.py SOURCE TARGET

pip install zstandard
"""

import io
import re
import sys
from pathlib import Path

import zstandard

JSON_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
UNREAD_FIELDS = re.compile(
    rf',"(?:physicalPlanDescription|[Dd]etails|metricType|Value|Metadata)":{JSON_STRING}'
)
UNREAD_EVENT = '{"Event":"SparkListenerTaskStart"'


def main() -> None:
    source, target = map(Path, sys.argv[1:])
    parameters = zstandard.ZstdCompressionParameters.from_level(12, window_log=24)
    with (
        io.TextIOWrapper(zstandard.ZstdDecompressor().stream_reader(source.open("rb"))) as lines,
        zstandard.ZstdCompressor(compression_params=parameters).stream_writer(target.open("wb")) as output,
    ):
        for line in lines:
            if not line.startswith(UNREAD_EVENT):
                output.write(UNREAD_FIELDS.sub("", line).encode())


if __name__ == "__main__":
    main()
