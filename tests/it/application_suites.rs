//! Scores replays and what-ifs on recorded TPC-DS and ETL applications. `--nocapture` prints the figures for
//! `results/what-if-accuracy.md`.

use spillbench::results::Outcome;
use spillbench::scenario::Document;

use crate::what_if::{
    compute_relative_error, get_fixture_path, import_log, measure_accuracy, predict_document,
};

fn assert_meets_targets(suite: &str) {
    let [replay, what_if] = measure_accuracy(&format!("applications/{suite}"), "");
    println!("{suite}\n  replay  {replay:.4?}\n  what-if {what_if:.4?}");
    for (accuracy, min_classification_accuracy, max_median_error, min_within_30_percent) in
        [(replay, 0.97, 0.05, 0.9), (what_if, 0.95, 0.1, 0.85)]
    {
        assert!(accuracy.classification_accuracy >= min_classification_accuracy, "{accuracy:?}");
        assert!(accuracy.median_error <= max_median_error, "{accuracy:?}");
        assert!(accuracy.fraction_within_30_percent >= min_within_30_percent, "{accuracy:?}");
    }
}

#[test]
fn predicts_tpcds_spill_from_every_log() {
    assert_meets_targets("tpcds");
}

#[test]
fn predicts_etl_spill_from_every_log() {
    assert_meets_targets("etl");
}

/// Replays `document`. Returns the fraction of the stages that spilled whose spill is within 15% of the log's.
fn measure_close_fraction(document: &Document) -> f64 {
    let result = predict_document(document, &[]);
    assert_eq!(result.outcome, Outcome::Ok);
    let totals = result.stage_totals();
    let imported = document.scenario(&[]).unwrap().imported.unwrap();
    let unmodelled_stages = imported.stages().filter(|stage| !stage.unmodelled.is_empty());
    assert_eq!(Vec::from_iter(unmodelled_stages.map(|stage| (stage.id, &stage.unmodelled))), []);
    let spilled_stages = imported.stages().filter(|stage| stage.logged_spill > 0);
    let errors = Vec::from_iter(
        spilled_stages
            .map(|stage| compute_relative_error(totals[&stage.id].memory_bytes_spilled, stage.logged_spill)),
    );
    let close_count = errors.iter().filter(|error| **error <= 0.15).count();
    println!("{close_count} of {} stages that spilled are within 15%", errors.len());
    close_count as f64 / errors.len() as f64
}

#[test]
fn replays_all_tpcds_queries_on_one_slot() {
    let document = import_log(&get_fixture_path("applications/tpcds-all/single-slot.zstd"));
    assert!(measure_close_fraction(&document) >= 0.95);
}

/// Whether a task spills depends here on the moment at which the other slot's task releases its memory.
#[test]
fn replays_all_tpcds_queries_on_shared_pool() {
    let document = import_log(&get_fixture_path("applications/tpcds-all/shared-pool.zstd"));
    assert!(measure_close_fraction(&document) >= 0.8);
}

/// In Spark, q51 spilled only because the broadcasts of q38 still filled the storage region.
#[test]
fn broadcasts_of_previous_query_lower_spill_threshold() {
    let document = import_log(&get_fixture_path("applications/tpcds/few-partitions.zstd"));
    let lines = document.text().lines().filter(|line| !line.starts_with("stale_blocks"));
    let unfitted_text = Vec::from_iter(lines).join("\n");
    let predict_q51_spill = |text: &str| {
        let steps = predict_document(&Document::parse(text, "edited").unwrap(), &[]).steps.into_iter();
        let steps = steps.filter(|step| step.name.as_deref() == Some("q51"));
        steps.map(|step| step.totals().memory_bytes_spilled).sum::<u64>()
    };
    assert!(compute_relative_error(predict_q51_spill(&unfitted_text), 117_440_128) < 0.05);
    let cleaned_text =
        unfitted_text.replace("\nlogged_peak", "\nstale_blocks = { is_cleaned = true }\nlogged_peak");
    assert_eq!(predict_q51_spill(&cleaned_text), 0);
}
