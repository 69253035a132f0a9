//! Writes the daemon's stdout and stderr from their own threads, so that a stalled reader blocks
//! neither container starts nor rule changes.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use palisade_telemetry::metrics::Series;

/// The capacity of each queue: about 3,000 violation records.
const MAX_QUEUED_BYTES: usize = 2 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The queue of violation records.
pub static STDOUT: LazyLock<LogQueue> = LazyLock::new(|| LogQueue::spawn(io::stdout()));
/// The queue of the agent's own messages.
pub static STDERR: LazyLock<LogQueue> = LazyLock::new(|| LogQueue::spawn(io::stderr()));

/// A bounded queue of lines, and the thread that writes them.
pub struct LogQueue {
    shared: Arc<SharedQueue>,
    drop_counter: OnceLock<Series>,
}

#[derive(Default)]
struct SharedQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    lines: VecDeque<Vec<u8>>,
    /// Includes the line that is being written.
    byte_count: usize,
}

impl LogQueue {
    fn spawn(output: impl Write + Send + 'static) -> Self {
        let shared = Arc::<SharedQueue>::default();
        let writer = shared.clone();
        // If the thread cannot be spawned, the queue fills and then counts its drops.
        let _ = thread::Builder::new().name("log".into()).spawn(move || writer.write_lines(output));
        Self { shared, drop_counter: OnceLock::new() }
    }

    /// Counts the lines that are dropped from now on in `counter`. Only the first call has an
    /// effect.
    pub fn set_drop_counter(&self, counter: Series) {
        let _ = self.drop_counter.set(counter);
    }

    /// Queues `line`, which ends with a newline, or drops it if the queue is full.
    pub fn push_line(&self, line: impl Into<Vec<u8>>) {
        let (line, mut state) = (line.into(), self.shared.lock());
        if state.byte_count + line.len() <= MAX_QUEUED_BYTES {
            state.byte_count += line.len();
            state.lines.push_back(line);
            self.shared.changed.notify_all();
        } else if let Some(counter) = self.drop_counter.get() {
            counter.inc();
        }
    }

    /// Waits until every queued line is written, for at most `timeout`.
    fn wait_until_empty(&self, timeout: Duration) {
        let (state, is_pending) =
            (self.shared.lock(), |state: &mut QueueState| state.byte_count > 0);
        drop(self.shared.changed.wait_timeout_while(state, timeout, is_pending));
    }
}

impl SharedQueue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_lines(&self, mut output: impl Write) {
        loop {
            let state = self.changed.wait_while(self.lock(), |state| state.lines.is_empty());
            let line = state.unwrap_or_else(PoisonError::into_inner).lines.pop_front();
            let line = line.unwrap_or_default();
            // There is no other output on which to report a write error.
            let _ = output.write_all(&line);
            self.lock().byte_count -= line.len();
            self.changed.notify_all();
        }
    }
}

/// Each write is one line, as `tracing_subscriber` passes each event in one call.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push_line(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits briefly until both queues are written. Call this before the process exits.
pub fn flush_queues() {
    STDOUT.wait_until_empty(FLUSH_TIMEOUT);
    STDERR.wait_until_empty(FLUSH_TIMEOUT);
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn stalled_reader_causes_counted_drops_and_receives_the_other_lines_in_order() {
        const LINE_COUNT: u64 = 5000;
        let (reader, writer) = io::pipe().unwrap();
        let (queue, drop_counter) = (LogQueue::spawn(writer), Series::default());
        queue.set_drop_counter(drop_counter.clone());
        (0..LINE_COUNT).for_each(|index| queue.push_line(format!("{index:01023}\n")));
        queue.wait_until_empty(Duration::from_millis(1));
        let queued_count = LINE_COUNT - drop_counter.get();
        assert!((2048..LINE_COUNT).contains(&queued_count), "{queued_count}");

        let lines = BufReader::new(reader).lines().take(queued_count as usize);
        let indexes: Vec<u64> = lines.map(|line| line.unwrap().parse().unwrap()).collect();
        assert!(indexes.is_sorted_by(|first, second| first < second));
        queue.wait_until_empty(Duration::from_secs(30));
        assert_eq!(queue.shared.lock().byte_count, 0);
    }
}
