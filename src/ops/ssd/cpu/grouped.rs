//! The gradients of `B` and `C`, which the tasks of a group add up one after another.
//!
//! A task adds its share of a chunk once the task before it has, so the threads do not affect the
//! order, and one running sum is all the memory needed. Tasks start in order, so the one that is
//! waited for is always running.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::chunk::tile;
use super::schedule::Chunk;
use super::{Task, Tasks};
use crate::cpu::tiles::{read_tile, write_tile, zero_tile};
use crate::cpu::{Buffer, Partials};
use crate::error::Result;
use crate::tensor::Tensor;

pub struct Grouped {
    /// `dB` and `dC`, and their running sums if a group has several tasks.
    targets: [Tensor; 2],
    sums: Option<(Tensor, Buffer)>,
    blocks: usize,
    /// For each task, the token from which its share is in.
    progress: Vec<AtomicUsize>,
}

impl Grouped {
    pub fn new(targets: [Tensor; 2], tasks: Tasks) -> Result<Self> {
        let mut sums = None;
        if tasks.blocks > 1 {
            let shape = [&[2], targets[0].transpose(1, 2).shape()].concat();
            // SAFETY: `memory` is kept beside the view.
            let (memory, view) = unsafe { Buffer::with_view("sums", &shape) }?;
            sums = Some((view.transpose(2, 3), memory));
        }
        let progress = tasks.iter().map(|_| AtomicUsize::new(usize::MAX)).collect();
        Ok(Self { targets, sums, blocks: tasks.blocks, progress })
    }

    /// Each task must take its share once, in the order of [`Tasks::iter`].
    pub fn share<'a>(&'a self, task: &'a Task) -> Share<'a> {
        Share { of: self, task }
    }

    /// Zeroes the targets if there are no heads, and so no tasks to write them.
    ///
    /// # Safety
    /// The targets must be writable, and no other thread may be using them.
    pub unsafe fn finish(self, threads: usize) -> Result<()> {
        if self.blocks == 0 {
            for target in self.targets {
                // SAFETY: the caller's promise.
                unsafe { Partials::new(target, 0)?.finish(threads) };
            }
        }
        Ok(())
    }
}

/// One task's part in the sums. It takes the row's chunks from last to first.
pub struct Share<'a> {
    of: &'a Grouped,
    task: &'a Task,
}

impl Share<'_> {
    /// Adds the (tokens, dstate) `gradients` of `B` and `C`, whose rows are `pitch` apart.
    ///
    /// # Safety
    /// The targets must be writable, and used by nothing but the shares.
    pub unsafe fn add(
        &self,
        chunk: &Chunk,
        gradients: [&mut [f32]; 2],
        pitch: usize,
        scratch: &mut [f32],
    ) {
        let is_first = self.task.block == 0;
        if !is_first {
            self.await_previous(chunk.tokens.start);
        }
        for (index, values) in gradients.into_iter().enumerate() {
            let sum = self.of.sums.as_ref().map(|sums| self.tile(&sums.0.select(0, index), chunk));
            if let Some(sum) = sum.filter(|_| !is_first) {
                read_tile(&sum, scratch, pitch);
                values.iter_mut().zip(&*scratch).for_each(|(value, earlier)| *value += earlier);
            }
            let to = sum.filter(|_| !self.is_last());
            let to = to.unwrap_or_else(|| self.tile(&self.of.targets[index], chunk));
            // SAFETY: the tasks before have left this tile, and those after wait for us.
            unsafe { write_tile(&to, values, pitch) };
        }
        self.reach(chunk.tokens.start);
    }

    /// In place of [`Self::add`], for padding.
    ///
    /// # Safety
    /// As for [`Self::add`].
    pub unsafe fn skip(&self, chunk: &Chunk) {
        for target in self.of.targets.iter().filter(|_| self.is_last()) {
            // SAFETY: only a group's last task writes to the targets.
            unsafe { zero_tile(&self.tile(target, chunk)) };
        }
    }

    fn is_last(&self) -> bool {
        self.task.block + 1 == self.of.blocks
    }

    fn tile(&self, tensor: &Tensor, chunk: &Chunk) -> Tensor {
        tile(tensor, self.task.row, &chunk.tokens, self.task.group)
    }

    /// The wait is usually part of one chunk, which is less than a sleeping thread takes to wake.
    fn await_previous(&self, token: usize) {
        while self.of.progress[self.task.index - 1].load(Ordering::Acquire) > token {
            thread::yield_now();
        }
    }

    fn reach(&self, token: usize) {
        self.of.progress[self.task.index].store(token, Ordering::Release);
    }
}

/// A task that panics must not leave the next one waiting.
impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.reach(0);
    }
}
