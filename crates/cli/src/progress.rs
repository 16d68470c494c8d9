//! Long waits on standard error: a bar on a terminal, and elsewhere one line as each begins.

use hf_hub::progress::{DownloadEvent, FileStatus, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::{Mutex, Once};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(100);

/// It shows nothing until it is first updated, and leaves the terminal when it is dropped.
pub struct Progress {
    bar: ProgressBar,
    begun: Once,
}

impl Progress {
    pub fn of_bytes(doing: &'static str) -> Progress {
        Progress::new(doing, "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")
    }

    pub fn of_items(doing: &'static str) -> Progress {
        Progress::new(doing, "{msg} {wide_bar} {pos}/{len}, {eta} left")
    }

    /// For work whose length is unknown.
    pub fn during<T>(doing: &'static str, work: impl FnOnce() -> T) -> T {
        let progress = Progress::new(doing, "{msg} {spinner} {elapsed}");
        progress.update(0, 1);
        work()
    }

    fn new(doing: &'static str, template: &str) -> Progress {
        let style = ProgressStyle::with_template(template).expect("the templates are well formed");
        let bar = ProgressBar::no_length().with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear);
        Progress { bar, begun: Once::new() }
    }

    pub fn update(&self, done: u64, total: u64) {
        self.begun.call_once(|| {
            if self.bar.is_hidden() {
                let _ = writeln!(io::stderr(), "{}", self.bar.message());
            } else {
                self.bar.enable_steady_tick(TICK);
            }
        });
        self.bar.set_length(total);
        self.bar.set_position(done);
    }
}

/// Shows the files that the hub's cache lacks, once bytes arrive.
pub struct Download {
    progress: Progress,
    /// The bytes that are here and those in all, by file; the files that arrive as one batch have no name.
    files: Mutex<HashMap<String, (u64, u64)>>,
}

impl Default for Download {
    fn default() -> Download {
        Download { progress: Progress::of_bytes("downloading"), files: Mutex::default() }
    }
}

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let mut all = self.files.lock().unwrap();
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                let arriving = files.iter().filter(|file| file.status == FileStatus::InProgress);
                all.extend(arriving.map(|file| (file.filename.clone(), (file.bytes_completed, file.total_bytes))));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                all.insert(String::new(), (*bytes_completed, *total_bytes));
            }
            _ => {}
        }
        // A batch also reports its files one by one.
        let summed = || all.values().copied().reduce(|sum, file| (sum.0 + file.0, sum.1 + file.1));
        if let Some((done, total)) = all.get("").copied().filter(|(done, total)| done < total).or_else(summed) {
            self.progress.update(done, total);
        }
    }
}
