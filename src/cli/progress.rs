//! Progress bars on standard error, drawn only when that is a terminal and cleared on drop.

use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::engine::Progress;

fn create_bar(length: usize, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
    let bar = ProgressBar::new(length as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        // Updates the elapsed time during a long task.
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

/// Shows the task progress of the running stage, as Spark's console does.
pub fn create_stage_callback() -> Arc<dyn Fn(Progress) + Send + Sync> {
    let bar = create_bar(0, "{msg} [{bar:30}] {pos}/{len} tasks, {elapsed}");
    Arc::new(move |progress| {
        bar.set_length(progress.tasks.into());
        bar.set_position(progress.finished_tasks.into());
        if progress.finished_tasks == 0 {
            bar.set_message(format!("step {}, stage {}", progress.step, progress.stage));
        }
    })
}

/// A progress bar for `run_count` runs of a sweep.
pub fn create_run_bar(run_count: usize) -> ProgressBar {
    create_bar(run_count, "[{bar:30}] {pos}/{len} runs, {elapsed}, about {eta} left  {wide_msg}")
}

/// Shows the finished and the total number of logs. It restarts when no log is finished.
pub fn create_log_callback() -> impl Fn(usize, usize) + Sync {
    let bar = create_bar(0, "[{bar:30}] {pos}/{len} logs, {elapsed}, about {eta} left");
    move |finished_count, log_count| {
        if finished_count == 0 {
            bar.set_length(log_count as u64);
            bar.reset_eta();
        }
        bar.set_position(finished_count as u64);
    }
}
