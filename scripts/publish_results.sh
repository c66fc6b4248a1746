#!/usr/bin/env bash
# Rebuilds every study in results/ with the native engine. Run it on an idle machine: it measures times.
# Copies each study's summary, CSV metrics and SVG plots. The full reports stay in target/studies.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --locked
spillbench=$PWD/target/release/spillbench
study_directory=target/studies
rm -rf "$study_directory"
mkdir -p "$study_directory"

publish_study() {
    local name=$1
    (cd "$study_directory" && "$spillbench" sweep "${@:2}" --out "$name")
    rm -rf "results/$name"
    mkdir -p "results/$name/plots"
    sed 's/\.png)/.svg)/' "$study_directory/$name/summary.md" >"results/$name/README.md"
    cp "$study_directory/$name/results.csv" "results/$name"
    cp "$study_directory/$name"/plots/*.{svg,csv} "results/$name/plots"
}

grid_axes=(--axis spark.memory.fraction=0.2,0.4,0.6,0.8 --axis spark.sql.shuffle.partitions=2,8,32)
publish_study sort sort-shuffle
publish_study aggregation aggregation "${grid_axes[@]}"
publish_study collect-list collect-list "${grid_axes[@]}"
publish_study eviction eviction
publish_study skew-remedies skew-join
publish_study reduce-or-group reduce-or-group
for name in distinct-counts cube explode partitioned-write full-join global-window; do
    publish_study "$name" "$name"
done
publish_study codecs sort-shuffle --axis spark.io.compression.codec=lz4,snappy,zstd --repeat 3

rm -rf results/against-spark
mkdir results/against-spark
"$spillbench" validate tests/fixtures/golden/*.toml --out "$study_directory/against-spark" >results/against-spark/figures.txt
cp "$study_directory"/against-spark/*.{svg,csv} results/against-spark
