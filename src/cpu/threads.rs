//! A parallel loop that follows the caller's thread count.
//!
//! rayon's global pool hangs in a forked child, whose threads are gone, so each process builds a
//! pool of its own. The calling thread works too.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{iter, ptr};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::Result;

/// Elements that repay waking one more thread, which takes some tens of microseconds.
const WORK_PER_THREAD: usize = 1 << 16;

/// How many of `threads` are worth using on `work` elements.
pub fn useful_threads(threads: usize, work: usize) -> usize {
    threads.min(work / WORK_PER_THREAD).max(1)
}

/// Calls `body` on every task, on up to `threads` threads; `work` counts the elements of all tasks.
///
/// The tasks may be a range, or disjoint slices such as `chunks_mut(n).enumerate()`.
pub fn for_each<T>(
    threads: usize,
    work: usize,
    tasks: impl ExactSizeIterator<Item = T> + Send,
    body: impl Fn(T) + Sync,
) {
    let workers = useful_threads(threads, work).min(tasks.len());
    let tasks = Mutex::new(tasks);
    run(workers, &|| {
        while let Some(task) = next(&tasks) {
            body(task);
        }
    });
}

/// [`for_each`] with a workspace for each thread.
///
/// All workspaces are made first, so that nothing has been written if one cannot be.
pub fn for_each_with<T, W: Send>(
    threads: usize,
    work: usize,
    tasks: impl ExactSizeIterator<Item = T> + Send,
    workspace: impl Fn() -> Result<W>,
    body: impl Fn(&mut W, T) + Sync,
) -> Result<()> {
    let workers = useful_threads(threads, work).min(tasks.len());
    let workspaces = (0..workers).map(|_| workspace()).collect::<Result<Vec<W>>>()?;
    let (tasks, workspaces) = (Mutex::new(tasks), Mutex::new(workspaces.into_iter()));
    run(workers, &|| {
        let Some(mut workspace) = next(&workspaces) else { return };
        while let Some(task) = next(&tasks) {
            body(&mut workspace, task);
        }
    });
    Ok(())
}

/// [`for_each_with`] over `0..count`, in which each thread starts on a share of its own.
///
/// Neighbouring tasks write to the same fresh huge pages. Threads that fault on one together each
/// clear a page, and all but one throw theirs away.
pub fn for_each_apart<W: Send>(
    threads: usize,
    work: usize,
    count: usize,
    workspace: impl Fn() -> Result<W>,
    body: impl Fn(&mut W, usize) + Sync,
) -> Result<()> {
    let workers = useful_threads(threads, work).min(count);
    let share = |index: usize| index * count / workers..(index + 1) * count / workers;
    let shares: Vec<_> = (0..workers).map(share).map(Mutex::new).collect();
    for_each_with(threads, work, 0..workers, workspace, |workspace, own| {
        while let Some(task) = next(&shares[own]) {
            body(workspace, task);
        }
        for other in (own + 1..workers).chain(0..own) {
            iter::from_fn(|| lock(&shares[other]).next_back())
                .for_each(|task| body(workspace, task));
        }
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn next<I: Iterator>(queue: &Mutex<I>) -> Option<I::Item> {
    lock(queue).next()
}

/// Runs `worker` on `workers` threads at once, or on this one alone if no more can be started.
fn run(workers: usize, worker: &(dyn Fn() + Sync)) {
    let Some(pool) = (workers > 1).then(|| pool(workers - 1)).flatten() else {
        return worker();
    };
    pool.in_place_scope(|scope| {
        for _ in 1..workers {
            scope.spawn(|_| worker());
        }
        worker();
    });
}

/// This process's pool, grown to at least `size` threads.
fn pool(size: usize) -> Option<Arc<ThreadPool>> {
    let mut pool = lock(&this_process().pool);
    if pool.as_ref().is_none_or(|pool| pool.current_num_threads() < size) {
        let builder = ThreadPoolBuilder::new().thread_name(|i| format!("anymamba-{i}"));
        *pool = Some(Arc::new(builder.num_threads(size).build().ok()?));
    }
    pool.clone()
}

struct Process {
    id: u32,
    pool: Mutex<Option<Arc<ThreadPool>>>,
}

/// A child never touches its parent's record: the lock may have been held at the fork.
fn this_process() -> &'static Process {
    static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
    let id = std::process::id();
    loop {
        let seen = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from `Box::into_raw` below, and is never freed.
        if let Some(process) = unsafe { seen.as_ref() }.filter(|process| process.id == id) {
            return process;
        }
        let fresh = Box::into_raw(Box::new(Process { id, pool: Mutex::new(None) }));
        // The loser of a race leaks its few bytes and takes the winner's record.
        let _ = CURRENT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        for threads in [0, 1, 2, 5] {
            let mut counts = [0; 100];
            for_each(threads, usize::MAX, counts.iter_mut(), |count| *count += 1);
            assert_eq!(counts, [1; 100]);
        }
    }

    #[test]
    fn every_task_of_every_share_runs_once() {
        for (count, threads) in (0..20).flat_map(|count| (0..6).map(move |each| (count, each))) {
            let done = Mutex::new(Vec::new());
            let record = |(): &mut (), task| lock(&done).push(task);
            for_each_apart(threads, usize::MAX, count, || Ok(()), record).unwrap();
            let mut done = done.into_inner().unwrap();
            done.sort_unstable();
            assert!(done.into_iter().eq(0..count), "{count} tasks on {threads} threads");
        }
    }

    #[test]
    fn small_work_stays_on_the_calling_thread() {
        let caller = std::thread::current().id();
        for_each(8, 1000, 0..1000, |_| assert_eq!(std::thread::current().id(), caller));
    }
}
